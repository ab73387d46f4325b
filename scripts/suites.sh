# shellcheck shell=bash
# For scripts that run each test in a process of its own.

# binary TEST: builds it with the same options as scripts/test, so that its build serves.
binary() {
    cargo test --quiet --workspace --all-features --no-run --test "$1" --message-format json-render-diagnostics |
        sed -n 's|.*"executable":"\([^"]*/deps/[^"]*\)".*|\1|p'
}

# list_tests SUITE...: a command for each of their tests that takes its providers from TEST_PROVIDERS.
list_tests() {
    local suite program
    for suite; do
        program=$(binary "$suite")
        # What names its own providers would only repeat the ordinary run, as it would on EFA. The examples ask for
        # loopback, which these devices lack.
        "$program" --list | sed -n "s|\(.*\): test$|$suite/\1|p" |
            grep -vFf <(grep -vE '^(#|$|connections/)' tests/efa-suite/not-on-efa.txt) -e /examples:: |
            grep -vFf <(grep -vE '^(#|$)' tests/verbs/not-on-verbs.txt) |
            sed "s|^$suite/|$program --exact |"
    done
}
