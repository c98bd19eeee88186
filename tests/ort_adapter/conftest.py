# These need ONNX Runtime's own environment, where `make test-ort` names their folder.
collect_ignore = ["runtime"]
