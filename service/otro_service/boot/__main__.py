import sys
from importlib import import_module

from otro_service.boot.console import Console

_PARTS = {"prepare": "prepare", "evidence": "broker", "serve": "serve"}

if __name__ == "__main__":
    console = Console.take_over()
    console.show_log()
    with console.refusing():
        # Only one part needs the service's heavy imports.
        import_module(f"otro_service.boot.{_PARTS[sys.argv[1]]}").main(console)
