# Sourced by the other scripts. Makes .venv in the checkout, and a driver if the machine has none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
# Most of what is installed is never imported, so Python compiles it on demand, and must keep the result.
unset PYTHONDONTWRITEBYTECODE

# The first argument is a list of extras, such as "[test]", or empty. Any others are more requirements.
# It takes the newest releases, as a user's install does. On Linux the default build of torch brings gigabytes
# of CUDA, which nothing here needs, so it tries torch's own index of CPU builds first.
install_package() {
  [ -x .venv/bin/uv ] || .venv/bin/python -m pip install --quiet uv
  local install=(uv pip install --quiet --python "$(command -v python)" --editable ".$1" "${@:2}")
  python -c "import importlib.metadata as m; m.version('torch')" 2>/dev/null || {
    echo "Installing torch, a CPU build if there is one."
    UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu 2>/dev/null && return
  }
  "${install[@]}"
}

# Prints the newest release that pyproject.toml admits, such as 2.14.
newest_torch() {
  echo "2.$(($(sed -nE 's/.*"torch>=.*,<2\.([0-9]+)".*/\1/p' pyproject.toml) - 1))"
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
