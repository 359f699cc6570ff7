#!/bin/sh
# Installs what the tests need beside Python: Chromium, Graphviz and the Vulkan loader.
set -eu

missing=""
[ -n "${CHROMIUM:-}" ] || command -v chromium >/dev/null || missing="$missing chromium"
command -v dot >/dev/null || missing="$missing graphviz"

if grep -qs '^ID=debian' /etc/os-release; then
    dpkg -s libvulkan1 >/dev/null 2>&1 || missing="$missing libvulkan1"
    [ -n "$missing" ] || exit 0
    sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
else
    case "$missing" in *chromium*) python -m playwright install chromium ;; esac
    case "$missing" in *graphviz*) echo "Install Graphviz to test SVG and PNG output." ;; esac
fi
