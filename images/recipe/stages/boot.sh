# The kernel with its modules, and busybox.
for package in $(locked '.*\.deb'); do
    dpkg-deb --extract "$package" "$RESULT"
done
ln -s usr/lib "$RESULT/lib"
depmod --basedir "$RESULT" "$(ls "$RESULT/usr/lib/modules")"
