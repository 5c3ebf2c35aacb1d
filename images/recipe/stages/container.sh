# The service without the guest around it. A container gets the GPU's driver from its host.
for part in "system-$PROFILE" "wheels-$PROFILE" native; do
    cp -al --remove-destination "/cache/$part/." "$RESULT"
done
install_wheels "$TMPDIR/added/$SITE" $(locked '.*\.whl')

# `otro serve` needs the tenant's client too. The packages that the stage was not given stay empty,
# and lose their subcommands.
cd /inputs
touch README.md
python3 <<'END'
import os, pathlib, tomllib
from scikit_build_core.build import build_wheel

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
for package in project["tool"]["scikit-build"]["wheel"]["packages"]:
    os.makedirs(package, exist_ok=True)
build_wheel(os.environ["TMPDIR"], {"wheel.cmake": "false"})
END
install_wheels "$TMPDIR/added/$SITE" "$TMPDIR"/otro-*.whl
sed -i -E '/ = /{/ = otro(_client|_service)?\./!d}' \
    "$TMPDIR/added/$SITE"/otro-*.dist-info/entry_points.txt
compile_python "$TMPDIR/added"
cp -al --remove-destination "$TMPDIR/added/." "$RESULT"
