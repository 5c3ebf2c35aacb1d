# Fails if a library in the given folder names one of NVIDIA's that is not there. They open each
# other only when first needed, so a missing one would otherwise show in the middle of a request.
set -euo pipefail
cd "$1"
# The last is for OpenSSL 1.1, and libnvidia-pkcs11-openssl3 takes its place.
unneeded='.*\.debug|libcudadebugger\..*|libnvidia-pkcs11\..*'
named=$(grep -ahoE 'lib(cuda|nvidia-)[a-z0-9-]*\.so\.[0-9][0-9a-z.]*' $(find . -type f) | sort -u)
status=0
for name in $(grep -vxE "$unneeded" <<<"$named"); do
    if [[ ! -e $name ]]; then
        echo "The driver names $name. Add its package to the driver's, and run \`make lock-image\`."
        status=1
    fi
done
exit $status
