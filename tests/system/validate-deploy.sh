#!/bin/bash
# Check the Compose file, and the Kubernetes manifest against the Dask operator's own schema.
# Needs Docker's Compose, and PyYAML and jsonschema, which daskgraphtex[test] brings.
set -euo pipefail
cd "$(dirname "$0")/../../deploy"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
${COMPOSE:-docker compose} config --quiet
pip install --quiet --no-deps --target "$work" dask-kubernetes
python - "$work"/dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds/daskjob.yaml <<'END'
import sys, jsonschema, yaml

def closed(schema):  # Kubernetes drops unknown keys in silence; here a misspelt one fails
    if isinstance(schema, dict):
        more = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return more | {key: closed(value) for key, value in schema.items()}
    return schema

(version,) = yaml.safe_load(open(sys.argv[1]))["spec"]["versions"]
manifest = yaml.safe_load(open("kubernetes.yaml"))
assert manifest["apiVersion"] == f"kubernetes.dask.org/{version['name']}"
jsonschema.validate(manifest["spec"], closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))
END
echo "Both are valid."
