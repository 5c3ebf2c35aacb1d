from tests.audit.conftest import tracer

__all__ = ["tracer"]
