//! lnx, which links other providers.

use libfabric::*;
use support::*;

#[test]
fn its_domain_is_refused_with_what_to_use_instead() {
    isolated_under(&[], &[("FI_LNX_PROV_LINKS", "shm")], || {
        if version() < Version::new(2, 2) {
            skip("before 2.2, lnx is absent or finds no device for this link");
            return Ok(());
        }
        let info = Hints::rdm().provider("lnx").caps(Caps::TAGGED).first()?;
        assert_fails(
            Domain::open(&info),
            ErrorKind::Unsupported,
            "each of the providers that it links",
        );
        Ok(())
    });
}
