# The guest's Python code. It is copied and not installed, since a distribution's metadata would
# bring the client's commands and dependencies into the measurement.
mkdir -p "$RESULT/$SITE"
cp -r /inputs/{otro,attestation/*,service/*} "$RESULT/$SITE"
compile_python "$RESULT"
