//! Format 1 of rail addresses and tickets, as release b056f0d wrote them for two rails on tcp.

use efa::{RailAddress, RemoteRailRegion};
use libfabric::Access;
use support::{TestResult, unhex};

const ADDRESS: &str = "524101041b00464101020000000200ad677f00000100000000000000006bb4214f\
    1b0046410102000000020082497f00000100000000000000003ebcc5d7\
    1b004641010200000002009e657f0000010000000000000000a66988e0\
    1b00464101020000000200b3ed7f0000010000000000000000bb7599fe";
const TICKET: &str = "525201022600465201020001040000000000000000000000000000000023c158b004000000000000c1bda58d\
    26004652010200010400000000000000000000000000000000b3021fb004000000000000e34388d1";

#[test]
fn a_rail_address_of_format_1_opens_whole() -> TestResult {
    let address = RailAddress::from_bytes(&unhex(ADDRESS))?;
    let ports = address
        .controls()
        .map(|control| control.socket_address().unwrap().port());
    assert_eq!(ports.collect::<Vec<_>>(), [33353, 46061]);
    assert_eq!(address.to_bytes(), unhex(ADDRESS));
    Ok(())
}

#[test]
fn a_rail_ticket_of_format_1_opens_whole() -> TestResult {
    let ticket = RemoteRailRegion::<u32>::from_bytes(&unhex(TICKET))?;
    let parts = ticket
        .regions()
        .iter()
        .map(|part| (part.address(), part.key(), part.len(), part.access()));
    assert_eq!(
        parts.collect::<Vec<_>>(),
        [0x58c1_2300_0000_0000, 0x1f02_b300_0000_0000].map(|key| (
            0,
            key,
            300,
            Access::REMOTE_WRITE
        ))
    );
    assert_eq!(ticket.to_bytes(), unhex(TICKET));
    Ok(())
}
