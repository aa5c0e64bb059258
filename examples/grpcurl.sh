#!/bin/sh
# gRPC from the shell, by reflection: sh grpcurl.sh SCAN.SUFFIX [HOST:PORT]
# In the response, arrays.labels.data is base64 of one little-endian int16 for each point.
set -eu
scan=$1
address=${2:-localhost:50051}

{
  printf '{"filename": "scan.%s", "options": {"confidence": "true"}, "cloud": "' "${scan##*.}"
  base64 <"$scan" | tr -d '\n'
  printf '"}'
} | grpcurl -plaintext -max-msg-sz 536870912 ${POINTSERVE_API_KEY:+-H "authorization: Bearer $POINTSERVE_API_KEY"} \
  -d @ "$address" pointserve.v1.PointServe/Segment
