# The TDX firmware: Debian's edk2 with Debian's patches, narrowed by firmware/configure.py.
mkdir "$TMPDIR/edk2"
cd "$TMPDIR/edk2"
tar -xf "$(locked 'edk2_.*\.orig\.tar\..*')" --strip-components=1 --no-same-owner
tar -xf "$(locked 'edk2_.*\.debian\.tar\..*')" --no-same-owner
for patch in $(grep -v '^#' debian/patches/series); do
    patch --silent --binary --fuzz=0 --strip=1 --input="debian/patches/$patch"
done
cp -r /inputs/firmware Otro
python3 Otro/configure.py

export PYTHON_COMMAND=python3
make -C BaseTools/Source/C -j "$(nproc)"
# edk2's set-up script reads its caller's arguments, and variables that are not set.
bash -c 'source edksetup.sh BaseTools && build "$@"' bash \
    --arch=X64 --tagname=GCC5 --buildtarget=RELEASE -n "$(nproc)" -D BUILD_SHELL=FALSE \
    --platform=OvmfPkg/IntelTdx/IntelTdxX64.dsc --pcd PcdBootRestrictToFirmware=TRUE
cp Build/IntelTdx/RELEASE_GCC5/FV/OVMF.fd "$RESULT/firmware.fd"
