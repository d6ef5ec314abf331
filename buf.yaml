version: v2
modules:
  - path: proto
lint:
  use: [STANDARD, COMMENTS]
  ignore_only:  # StreamPower shares the messages of AllocatePower.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/airtakt/v1/sensors.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/airtakt/v1/sensors.proto]
    RPC_RESPONSE_STANDARD_NAME: [proto/airtakt/v1/sensors.proto]
breaking:
  use: [FILE]
