# Compiles otro_p384.ko. Arguments: BearSSL's archive, the kernel's headers, and a new folder.
set -euo pipefail
here=$(dirname "$0")
mkdir -p "$3"/{bearssl,libc}
tar -xf "$1" -C "$3/bearssl" --strip-components=1
cp "$here"/{Kbuild,bearssl.txt,p384.c} "$3"
for header in limits stddef stdint string; do
    cp "$here/libc.h" "$3/libc/$header.h"
done
# The builder has no pahole, and the guest no use for BTF.
make -C "$2" M="$3" CONFIG_DEBUG_INFO_BTF_MODULES= modules
