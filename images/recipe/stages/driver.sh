# NVIDIA's open modules, compiled for the guest's kernel, with their firmware and libraries.
kernel=$(ls /cache/boot/usr/lib/modules)
unpacked=$TMPDIR/unpacked
for package in $(locked '.*\.deb'); do
    case ${package##*/} in
    linux-* | libelf*) dpkg-deb --fsys-tarfile "$package" | tar -xC / --keep-directory-symlink ;;
    *) dpkg-deb --extract "$package" "$unpacked" ;;
    esac
done

# Some packages hold NVIDIA's whole source tree, and others just its kernel-open folder.
source=$(dirname "$(find "$unpacked/usr/src" -name conftest.sh)")
# A stable update of Linux gave this function a fourth argument, which older drivers do not pass.
if grep -q exclude_bars /usr/src/linux-headers-*-common/include/linux/pci.h &&
    ! grep -q pci_resize_resource "$source/conftest.sh"; then
    sed -i -E 's/(pci_resize_resource\(.*requested_size)\)/\1, 0)/' "$source/nvidia/nv-pci.c"
fi
export KBUILD_BUILD_TIMESTAMP=@0 KBUILD_BUILD_USER=otro KBUILD_BUILD_HOST=otro
p384=$TMPDIR/p384
bash /inputs/driver/build-p384.sh "$(locked 'bearssl_.*orig.*')" \
    "/usr/src/linux-headers-$kernel" "$p384"
# Each function that our module exports takes the place of Linux's without the prefix.
KCPPFLAGS=$(sed -E 's/.*\t(otro_(\w+))\t.*/-D\2=\1/' "$p384/Module.symvers" | paste -sd' ') \
    make --keep-going -C "${source%/kernel-open}" -j "$(nproc)" KERNEL_UNAME="$kernel" \
    KBUILD_EXTRA_SYMBOLS="$p384/Module.symvers" NV_KERNEL_MODULES="nvidia nvidia-uvm" modules
bash /inputs/driver/check-imports.sh "$source"/nvidia{,-uvm}.ko

modules=usr/lib/modules/$kernel
mkdir -p "$RESULT/$modules/extra" "$RESULT"/usr/{bin,lib/x86_64-linux-gnu}
cp "$source"/nvidia{,-uvm}.ko "$p384/otro_p384.ko" "$RESULT/$modules/extra"
strip --strip-debug "$RESULT/$modules"/extra/*.ko
cp "/cache/boot/$modules"/modules.{order,builtin,builtin.modinfo} "$RESULT/$modules"
# The driver asks Linux for AES-GCM by name. The root gets AES-NI's and no other, so there is no
# table-based one to fall back on.
needed=$(modinfo --field depends "$source"/nvidia{,-uvm}.ko | tr , '\n' |
    awk '$0 != "nvidia" && $0 != "otro_p384"')
modprobe --dirname /cache/boot --set-version "$kernel" --all --show-depends aesni_intel $needed |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | xargs cp -t "$RESULT/$modules/extra"
ln -s usr/lib "$RESULT/lib"
# A symbol that neither the kernel nor another module has would stop a module from loading.
depmod --basedir "$RESULT" --errsyms --symvers "/usr/src/linux-headers-$kernel/Module.symvers" \
    "$kernel" 2>&1 | tee "$TMPDIR/depmod.log"
if grep -E 'unknown symbol|disagrees' "$TMPDIR/depmod.log"; then
    exit 1
fi
rm "$RESULT/lib"

mv "$(find "$unpacked" -type d -path '*lib/firmware')" "$RESULT/usr/lib"
mv "$unpacked/usr/bin/nvidia-persistenced" "$RESULT/usr/bin"
find "$unpacked/usr/lib" -name 'lib*.so*' -exec mv -t "$RESULT/usr/lib/x86_64-linux-gnu" {} +
bash /inputs/driver/check-libraries.sh "$RESULT/usr/lib/x86_64-linux-gnu"
