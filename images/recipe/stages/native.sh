# The tokenizer's native core.
cmake=/$SITE/cmake/data/bin/cmake
$cmake -S /inputs -B "$TMPDIR" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE=/usr/bin/python3 -Dnanobind_DIR="$(python3 -m nanobind --cmake_dir)"
$cmake --build "$TMPDIR"
$cmake --install "$TMPDIR" --strip --prefix "$RESULT/$SITE"
