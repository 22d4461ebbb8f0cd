version: v2
lint:
  use:
    - STANDARD
  except:
    # Both ends of a task channel speak one `Frame`, and several calls return the `Job` they changed.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
