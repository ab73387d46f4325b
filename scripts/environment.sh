# shellcheck shell=bash
# Sourced by the scripts that build and run things.

# rustup's folder, for a shell that was opened before rustup ran; and where `ip` and `nft` are.
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin

# Debian's libfabric loads libinfinipath, whose signal handlers hide crashes.
export IPATH_NO_BACKTRACE=1

# Left alone, libfabric's own tools pick the first real network interface.
export FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo FI_UDP_IFACE=lo FI_NET_IFACE=lo
