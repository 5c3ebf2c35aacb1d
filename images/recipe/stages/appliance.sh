# Writes the files that a host boots into /output. The root still lacks its hash tree.
boot=/cache/boot root=/cache/root-$PROFILE initrd=$TMPDIR/initrd
kernel=$(ls $boot/usr/lib/modules)

mkdir -p "$initrd"/{bin,dev,modules,proc,root,run,sys}
install -m 755 /inputs/initrd/init "$initrd/init"
cp $boot/usr/bin/busybox "$initrd/bin"
for file in /usr/sbin/dmsetup $(chroot "$root" ldd /usr/sbin/dmsetup | grep -o '/[^ ]*'); do
    mkdir -p "$initrd${file%/*}"
    chroot "$root" cat "$file" >"$initrd$file"
    chmod 755 "$initrd$file"
done
# Numbered, so that each is loaded after those that it needs.
number=10
for module in $(modprobe --dirname $boot --set-version "$kernel" --all --show-depends \
    $(cat /inputs/initrd/modules "/inputs/initrd/modules.$PROFILE" | grep -v '^#') |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    number=$((number + 1))
    xz --decompress --stdout "$module" >"$initrd/modules/$number-$(basename "$module" .xz)"
done
find "$initrd" -exec touch --no-dereference --date=@0 {} +
(cd "$initrd" && find . | sort | cpio --quiet --create --format=newc --reproducible --owner=0:0) |
    zstd --quiet --single-thread -3 >/output/initrd

cp "$boot/boot/vmlinuz-$kernel" /output/kernel
cp /cache/firmware/firmware.fd /output
mkfs.erofs --quiet -b 4096 -T 0 -U clear -x -1 --all-root /output/root.img "$root"
# So that a rebuild which differs can name the files.
(cd "$root" && find . -type f -print0 | sort -z | xargs -0 sha256sum) >/output/root.sha256
chown "$(stat --format=%u:%g /output)" /output/*
