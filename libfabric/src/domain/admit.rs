//! Domains that are refused because their provider would later abort or corrupt the process.

use crate::{
    discovery::{EndpointType, Info, Nic},
    error::{Error, Result},
    ffi::version::{Version, api_version},
    os::shortage,
    provider::{efa::fork, ibverbs},
};

/// Call it just before `fi_domain`.
pub(super) fn admit(info: &Info) -> Result<()> {
    if let Some(reason) = info.quirks().refusal {
        return Err(Error::unsupported(format!("{} {reason}", info.provider())));
    }
    if info.quirks().assumes_rdma_of_newer_parts && lacks_assumed_rdma(info) {
        return Err(Error::unsupported(format!(
            "{} has no RDMA, on which the provider aborts unless the program is built with the headers of 1.18 or later",
            info.domain_name()
        )));
    }
    if info.quirks().overlooks_failed_threads {
        shortage::check_threads()?;
    }
    if info.quirks().handles_fork {
        fork::admit_domain()?;
    }
    Ok(())
}

fn lacks_assumed_rdma(info: &Info) -> bool {
    let lacks = |nic: &Nic| {
        !matches!(nic.device_id(), Some("0xefa0" | "0xefa1"))
            && nic
                .name()
                .and_then(ibverbs::efa_rdma)
                .is_some_and(|rdma| !rdma.read)
    };
    api_version() < Version::new(1, 18)
        && info.endpoint_type() == EndpointType::Rdm
        && info.nic().is_some_and(lacks)
}
