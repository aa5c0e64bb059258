#!/bin/sh
# REST from the shell: sh curl.sh SCAN [URL]. Writes labelled.laz and preview.png.
set -eu
scan=$1
url=${2:-http://localhost:8080}

post() {
  route=$1
  shift
  # The uploaded filename determines the format. Options are query parameters.
  curl -sS --fail-with-body ${POINTSERVE_API_KEY:+-H "Authorization: Bearer $POINTSERVE_API_KEY"} \
    -F "file=@\"$scan\"" "$url/v1/$route" "$@"
}

post inspect
echo
post 'segment?output=laz&confidence=true' -o labelled.laz
post 'segment?output=png' -o preview.png
