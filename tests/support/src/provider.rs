//! The providers that tests run on.

use crate::{Other, TestResult, skip};
use libfabric::{Caps, Domain, Endpoint, Hints, Info, Order, Peer, Result, Shared, Threading};

/// Those in `TEST_PROVIDERS`, with commas between; by default tcp, sockets and shm.
pub fn tested() -> Vec<String> {
    std::env::var("TEST_PROVIDERS")
        .as_deref()
        .unwrap_or("tcp,sockets,shm")
        .split(',')
        .map(str::to_owned)
        .collect()
}

/// Hints for reliable endpoints on this host. `efa` and `efa-direct` stand for those fabrics.
pub fn hints(provider: &str) -> Hints {
    match provider {
        "efa" => Hints::rdm().provider("efa").fabric("efa").loopback(),
        "efa-direct" => hints("efa").fabric("efa-direct").order(Order::empty()),
        // It refuses loopback, so `scripts/test-intel` gives it a network of its own.
        "psm3" => Hints::rdm().provider(provider),
        "verbs;ofi_rxm" => Hints::rdm().provider(provider).source(&verbs_address(), ""),
        _ => Hints::rdm().provider(provider).loopback(),
    }
}

/// Panics if the provider is missing, or lacks `caps`.
#[track_caller]
pub fn info(provider: &str, caps: Caps) -> Info {
    hints(provider)
        .caps(caps)
        .first()
        .unwrap_or_else(|error| panic!("{provider} should offer {caps}: {error}"))
}

/// Runs `test` on each of [`tested`].
#[track_caller]
pub fn each(caps: Caps, test: impl Fn(&Info) -> TestResult) {
    on(&tested(), caps, test);
}

/// Runs `test` on each of these providers.
#[track_caller]
pub fn on(providers: &[impl AsRef<str>], caps: Caps, test: impl Fn(&Info) -> TestResult) {
    for provider in providers {
        let info = info(provider.as_ref(), caps);
        println!("on {info}");
        if let Err(error) = test(&info) {
            panic!("on {info}: {error}");
        }
    }
}

/// Defines a test for each provider that is named, such as `name::shm`. The body is given the
/// provider's full name.
///
/// The names are `tcp`, `rxm`, `sockets`, `shm` and `rxd`. `cargo test NAME::rxm` runs one case on
/// one provider.
#[macro_export]
macro_rules! cases {
    ($($(#[doc = $doc:literal])* #[on($($provider:ident),*)] fn $name:ident($given:ident: &str) -> TestResult $body:block)*) => {$(
        $(#[doc = $doc])*
        fn $name($given: &str) -> $crate::TestResult $body

        mod $name {$(
            #[test]
            fn $provider() {
                $crate::case(stringify!($provider), super::$name);
            }
        )*}
    )*};
}

/// Runs `test` on the provider that [`cases!`] calls `name`, or reports that this version of
/// libfabric lacks it.
pub fn case(name: &str, test: impl FnOnce(&str) -> TestResult) {
    Other::serve_if_asked();
    let provider = match name {
        "rxm" => "tcp;ofi_rxm",
        "rxd" => "udp;ofi_rxd",
        "tcp" if info("tcp", Caps::TAGGED).provider() != "tcp" => {
            return skip(&format!(
                "libfabric {} has reliable tcp endpoints only through rxm",
                libfabric::version()
            ));
        }
        name => name,
    };
    test(provider).unwrap_or_else(|error| panic!("on {provider}: {error}"));
}

/// Two endpoints of one domain, each a peer of the other.
#[derive(Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Pair<M: Threading = Shared> {
    pub domain: Domain<M>,
    pub a: Endpoint<M>,
    pub b: Endpoint<M>,
    pub to_a: Peer,
    pub to_b: Peer,
}

impl Pair {
    /// In a `Shared` domain.
    pub fn open(info: &Info) -> Result<Self> {
        Self::open_as(info)
    }

    /// In a domain of mode `M`.
    pub fn open_as<M: Threading>(info: &Info) -> Result<Pair<M>> {
        let domain = Domain::open_as::<M>(info)?;
        Self::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)
    }

    /// Introduces two endpoints to each other.
    pub fn of<M: Threading>(a: Endpoint<M>, b: Endpoint<M>) -> Result<Pair<M>> {
        let to_a = b.insert(&a.address()?)?;
        let to_b = a.insert(&b.address()?)?;
        Ok(Pair {
            domain: a.domain().clone(),
            a,
            b,
            to_a,
            to_b,
        })
    }
}

/// verbs has no loopback interface, so `scripts/with-verbs` makes a device whose packets go nowhere
/// else.
pub fn verbs_address() -> String {
    std::env::var("TEST_VERBS_ADDRESS").expect("verbs runs under scripts/with-verbs")
}
