#!/usr/bin/env bash
# Runs tests in Python for Windows, under Wine: in an ordinary Python, and in an embedded one that
# is laid out as in ComfyUI's portable build. It needs Debian or its kin, and micromamba.
# Usage: test_windows.sh PYTHON TORCH_VERSION PYTEST_ARGUMENTS...
set -euo pipefail
python=$1 torch=$2
shift 2
project=$PWD
home=$project/build/windows-$torch
mkdir -p "$home"

if ! command -v wine >/dev/null; then
    sudo=$(command -v sudo || true)
    $sudo apt-get update
    $sudo apt-get install -y --no-install-recommends wine wine64
fi

export WINEPREFIX=$home/prefix WINEDEBUG=-all
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
export KMP_AFFINITY=disabled # or OpenMP fails at `import torch`
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

install() {
    "$python" -m pip install --quiet --no-compile --upgrade --target "$home/python/Lib/site-packages" \
        --platform win_amd64 --python-version 3.13 --only-binary=:all: --ignore-requires-python "$@"
}

if [ ! -e "$home/ready" ]; then
    rm -rf "$home/python" "$home/embedded"
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --root-prefix "$home/mamba" \
        --prefix "$home/python" --platform win-64 --override-channels -c conda-forge python=3.13
    rm "$home/python/DLLs/_wmi.pyd" # Wine 8 aborts in the query that `platform` makes with it.
    # pip reads markers as on Linux, and would add CUDA's packages to torch.
    install --no-deps "torch==$torch"
    install llvmlite charset-normalizer click colorama jinja2 numpy platformdirs pyelftools rich \
        filelock fsspec networkx setuptools sympy "mpmath<1.4" typing_extensions \
        expecttest pip pytest pytest-xdist

    mkdir "$home/embedded"
    cp "$home"/python/Library/bin/*.dll "$home/embedded"
    cp "$home"/python/{*.dll,python.exe} "$home/embedded"
    ln -s ../python/Lib ../python/DLLs "$home/embedded"
    printf '%s\r\n' Lib DLLs . "import site" >"$home/embedded/python313._pth"

    wineboot --init
    wine winecfg -v win10
    touch "$home/ready"
fi
# Python's own copying needs CopyFile2, which Wine 8 lacks. So the wheel is built outside.
install --no-deps dist/firesteel-*.whl

for kind in python embedded; do
    # Wine gives a program no usable standard streams but pipes.
    true | wine "$home/$kind/python.exe" -s -m pytest -p no:cacheprovider "$@" 2>&1 | cat
done
