# docs/serving.md explains this target. It does without .venv, which a borrowed machine lacks.
.PHONY: test-gpu

test-gpu:
	PYTHONPATH="attestation:service$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m tests.gpu $(GPU_OPTIONS)
