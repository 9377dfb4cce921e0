# Sourced by the other scripts. Makes .venv in the checkout, and a driver if the machine has none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
# Most of what is installed is never imported, so Python compiles it on demand, and must keep the result.
unset PYTHONDONTWRITEBYTECODE

# On Linux the default build of torch brings gigabytes of CUDA, which nothing here needs.
install_cpu_torch() {
  python -m pip show --quiet torch 2>/dev/null && return
  echo "Installing torch into .venv, a CPU build if there is one."
  python -m pip install --quiet --no-compile "torch==2.13.0+cpu" 2>/dev/null && return
  python -m pip install --quiet uv && uv pip install --python .venv --torch-backend cpu "torch>=2.11" && return
  python -m pip install --quiet --no-compile "torch>=2.11"
}

# The argument is a list of extras, such as "[test]", or empty.
install_package() {
  install_cpu_torch
  python -m pip install --quiet --no-compile --editable ".$1"
}

has_adapter() {
  TORCH_WEBGPU_BACKEND=$1 python -W ignore -c "import torch_webgpu_ops as wg; wg.adapter_info()" 2>/dev/null
}

install_driver_if_needed() {
  if [ "$(uname)" != Linux ] || has_adapter wgpu; then return; fi
  echo "No GPU adapter was found. Installing Mesa's Vulkan drivers, which include a software one."
  local sudo=""
  [ "$(id -u)" = 0 ] || sudo=sudo
  if command -v apt-get >/dev/null; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq mesa-vulkan-drivers libvulkan1 >/dev/null
  elif command -v dnf >/dev/null; then
    $sudo dnf install -y mesa-vulkan-drivers vulkan-loader
  else
    echo "Install lavapipe with your package manager (on Arch: vulkan-swrast), then run this again." >&2
    exit 1
  fi
}
