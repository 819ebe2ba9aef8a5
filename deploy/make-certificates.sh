#!/bin/sh
# Make an authority and one certificate, which the scheduler, workers and clients all present to each other.
# Usage: make-certificates.sh [DIRECTORY]. Point DASK_CONFIG at DIRECTORY/dask.yaml wherever Dask runs.
set -eu
directory=${1:-certificates}
if [ -e "$directory/dask.key" ]; then
    echo "$directory already holds certificates. Remove it, or name another directory." >&2
    exit 2
fi
umask 077
mkdir -p "$directory"
cd "$directory"
new_key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"

openssl req -x509 $new_key -days 365 -subj "/CN=daskgraphtex authority" -keyout authority.key -out authority.pem \
    -addext "keyUsage=critical,keyCertSign"
openssl req $new_key -subj "/CN=daskgraphtex" -keyout dask.key -out dask.csr
printf 'basicConstraints=CA:FALSE\nextendedKeyUsage=serverAuth,clientAuth\nauthorityKeyIdentifier=keyid\n' >dask.ext
openssl x509 -req -in dask.csr -days 365 -CA authority.pem -CAkey authority.key -set_serial 1 -extfile dask.ext \
    -out dask.pem
rm authority.key dask.csr dask.ext # without the authority's key, nobody can mint another certificate

cat >dask.yaml <<END
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: "${MOUNTED_AT:-$PWD}/authority.pem"
      scheduler: &identity
        cert: "${MOUNTED_AT:-$PWD}/dask.pem"
        key: "${MOUNTED_AT:-$PWD}/dask.key"
      worker: *identity
      client: *identity
END
echo "export DASK_CONFIG='$PWD/dask.yaml'"
