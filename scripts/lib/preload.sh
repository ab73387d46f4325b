# shellcheck shell=bash
# Sourced by the scripts that run a command under one of the preload libraries in tests/.

# preload NAME [COMPILER_FLAG...]
# Builds the C files in tests/NAME, from there, unless that was done before, and appends the
# library to LD_PRELOAD.
preload() {
  local name=$1 root directory digest library
  shift
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
  local compile=("${CC:-cc}" -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror
    -fPIC -fvisibility=hidden -fno-strict-aliasing -pthread -shared "$@")

  # The name holds a digest of the inputs, so a library that is in use is never rewritten.
  digest=$({ echo "${compile[*]}" && cat "$root/tests/$name"/*; } | cksum)
  directory=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/preload")
  library=$directory/$name-${digest%% *}.so
  if [[ $library == *[\ :]* ]]; then
    echo "LD_PRELOAD cannot hold a space or a colon, as in $library; set CARGO_TARGET_DIR" >&2
    return 125
  fi
  if [[ ! -e $library ]]; then
    mkdir -p "$directory"
    if ! (cd "$root/tests/$name" && "${compile[@]}" ./*.c -o "$library.$$"); then
      echo "cannot build tests/$name; its README.md lists what it needs" >&2
      return 125
    fi
    mv -f "$library.$$" "$library"
  fi
  # Loaded twice, the library would take itself for the one that it wraps.
  if [[ :${LD_PRELOAD:-}: != *":$library:"* ]]; then
    export LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$library
  fi
}
