# The service's dependencies.
install_wheels "$RESULT/$SITE" $(locked '.*\.whl')
if [[ $PROFILE == h100 ]]; then
    # FlashInfer links its kernels as if CUDA's toolkit were installed, and the wheels lack these.
    ln -s lib "$RESULT/$SITE/nvidia/cu13/lib64"
    for library in "$RESULT/$SITE"/nvidia/cu13/lib/lib{cudart,nvrtc,cublas,cublasLt}.so.13; do
        test -f "$library"
        ln -s "${library##*/}" "${library%.13}"
    done
fi
compile_python "$RESULT"
