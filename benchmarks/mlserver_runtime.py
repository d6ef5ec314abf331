"""Runs in MLServer's own environment: serves an ONNX policy or, as a script, writes a request for it."""

import os
import sys

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.grpc.converters import ModelInferRequestConverter
from mlserver.types import InferenceRequest, InferenceResponse

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class OnnxModel(MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        [mean] = self._session.run(["mean"], {"features": inputs["features"], "cell": inputs["cell"].ravel()})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("mean", mean)])


if __name__ == "__main__":
    learner_count, feature_count = map(int, sys.argv[1:])
    features = np.random.default_rng(0).standard_normal((learner_count, feature_count), np.float32)
    inputs = [
        NumpyCodec.encode_input("features", features),
        NumpyCodec.encode_input("cell", np.arange(learner_count) % 4),
    ]
    request = ModelInferRequestConverter.from_types(InferenceRequest(inputs=inputs), "policy", use_raw=True)
    sys.stdout.buffer.write(request.SerializeToString())
