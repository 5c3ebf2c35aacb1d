# The tenant's client on Debian's Python, with no tokenizer and no engine.
source /inputs/stages/system.sh

# The builder has no setuptools, and any backend makes the same wheel of pure Python.
cd /inputs
python3 <<'END'
import glob, os
from scikit_build_core.build import build_wheel

build_wheel(os.environ["TMPDIR"], {"wheel.cmake": "false", "wheel.packages": glob.glob("otro_*")})
END
install_wheels "$RESULT/$SITE" $(locked '.*\.whl') "$TMPDIR"/otro_client-*.whl
compile_python "$RESULT"
