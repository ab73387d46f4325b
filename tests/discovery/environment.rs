//! libfabric's parameters, and those that would make it abort.

use crate::child::{isolated, on_efa};
use crate::{assert_contains, assert_fails};
use libfabric::{
    ErrorKind, Hints, ParameterType, Version, fatal_variables, parameters, providers, version,
};

#[test]
fn parameters_have_a_type_help_and_their_value() {
    isolated(
        &[("FI_TCP_IFACE", "lo"), ("FI_UNIVERSE_SIZE", "77")],
        || {
            let all = parameters().unwrap();
            let find = |name| {
                all.iter()
                    .find(|parameter| parameter.name() == name)
                    .expect(name)
            };
            assert_eq!(
                (find("FI_TCP_IFACE").kind(), find("FI_TCP_IFACE").value()),
                (ParameterType::String, Some("lo"))
            );
            let size = find("FI_UNIVERSE_SIZE");
            assert_eq!(
                (size.kind(), size.value()),
                (ParameterType::Size, Some("77"))
            );
            assert_eq!(find("FI_PROVIDER").value(), None);
            assert_contains(find("FI_LOG_LEVEL").help(), "warn");
        },
    );
}

fn assert_refused(name: &str, value: &str) {
    let found = fatal_variables();
    assert_eq!(
        found
            .iter()
            .map(|each| (each.name(), each.value()))
            .collect::<Vec<_>>(),
        [(name, value)]
    );
    assert_contains(found[0].remedy(), "unset");
    let message = format!("{name}={value:?} can make libfabric {} abort", version());
    assert_fails(
        Hints::rdm().provider("tcp").query(),
        ErrorKind::InvalidInput,
        &message,
    );
    assert_fails(providers(), ErrorKind::InvalidInput, &message);
    assert_fails(parameters(), ErrorKind::InvalidInput, &message);
    // This would abort if it initialised the providers.
    libfabric::route_log().unwrap();
}

fn assert_harmless() {
    assert_eq!(fatal_variables(), []);
    Hints::rdm().provider("efa").query().unwrap();
}

/// With a device, the provider reads its variables in every version, so one that is let through is
/// really tried.
#[test]
fn a_fatal_variable_is_an_error_in_the_versions_that_it_would_abort() {
    let since = |major, minor| version() >= Version::new(major, minor);
    for (name, value, is_fatal) in [
        ("FI_EFA_MTU_SIZE", "4096", since(1, 18)),
        ("FI_EFA_TX_IOV_LIMIT", "4", since(1, 19)),
        ("FI_EFA_RX_IOV_LIMIT", "4", since(1, 19)),
        ("FI_EFA_SHM_MAX_MEDIUM_SIZE", "4096", !since(1, 20)),
        ("FI_EFA_TX_MIN_CREDITS", "0", since(1, 18)),
        ("FI_EFA_TX_MIN_CREDITS", "many", since(1, 18)),
        ("FI_EFA_TX_MIN_CREDITS", "4294967296", since(1, 18)),
        ("FI_EFA_TX_MIN_CREDITS", "0x20", false),
        ("FI_EFA_IFACE", "", since(2, 0)),
        ("FI_EFA_IFACE", "all", false),
        ("FI_EFA_USE_DEVICE_RDMA", "maybe", since(1, 18)),
        ("FI_EFA_USE_DEVICE_RDMA", "Off", false),
    ] {
        on_efa(&[(name, value)], || {
            if is_fatal {
                assert_refused(name, value)
            } else {
                assert_harmless()
            }
        });
    }
}

#[test]
fn huge_pages_with_fork_support_are_fatal_only_on_a_kernel_that_needs_it() {
    let huge = ("FI_EFA_USE_HUGE_PAGE", "1");
    for request in [("FI_EFA_FORK_SAFE", "yes"), ("RDMAV_FORK_SAFE", "0")] {
        on_efa(&[huge, request, ("EFA_SIM_FORK", "disabled")], || {
            if version() >= Version::new(1, 19) {
                assert_refused(huge.0, huge.1)
            } else {
                assert_harmless()
            }
        });
    }
    on_efa(
        &[
            huge,
            ("FI_EFA_FORK_SAFE", "1"),
            ("EFA_SIM_FORK", "unneeded"),
        ],
        assert_harmless,
    );
    on_efa(
        &[
            huge,
            ("FI_EFA_FORK_SAFE", "0"),
            ("EFA_SIM_FORK", "disabled"),
        ],
        assert_harmless,
    );
}
