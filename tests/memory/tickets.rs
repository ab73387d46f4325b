//! The stored forms of tickets and addresses.

use crate::*;
use ErrorKind::InvalidInput;
use support::unhex;

// As release b056f0d writes them. Every later release must read the two of version 1.
const TICKET: &str = "465201030001080000000010000000000000efcdab896745230118000000000000005e58dbb6";
const ADDRESS: &str = "46410102000000020012677f000001000000000000000040fff755";
const TICKET_OF_VERSION_2: &str =
    "465202030001080000000010000000000000efcdab89674523011800000000000000211f910f";

#[test]
fn version_1_is_pinned() -> TestResult {
    let ticket = RemoteRegion::<u64>::from_raw_parts(0x1000, 0x0123_4567_89ab_cdef, 3, BOTH)?;
    assert_eq!(ticket.to_bytes(), unhex(TICKET));
    let read = RemoteRegion::<u64>::from_bytes(&unhex(TICKET))?;
    assert_eq!(
        (read.address(), read.key(), read.len(), read.access()),
        (0x1000, 0x0123_4567_89ab_cdef, 3, BOTH)
    );
    assert_fails(
        RemoteRegion::<u64>::from_bytes(&unhex(TICKET_OF_VERSION_2)),
        ErrorKind::Unsupported,
        "version 2",
    );

    let address: Address = "fi_sockaddr_in://127.0.0.1:4711".parse()?;
    assert_eq!(
        (address.to_bytes(), Address::from_bytes(&unhex(ADDRESS))?),
        (unhex(ADDRESS), address)
    );
    Ok(())
}

#[test]
fn any_damage_to_one_byte_and_any_other_length_is_an_error() {
    let good = unhex(TICKET);
    for place in 0..good.len() {
        for flipped in 1..=u8::MAX {
            let mut damaged = good.clone();
            damaged[place] ^= flipped;
            assert_fails(
                RemoteRegion::<u64>::from_bytes(&damaged),
                InvalidInput,
                "ticket",
            );
        }
        assert_fails(
            RemoteRegion::<u64>::from_bytes(&good[..place]),
            InvalidInput,
            "ticket",
        );
    }
    for other in [[&good[..], &[0]].concat(), vec![0; 1 << 20], unhex(ADDRESS)] {
        assert_fails(
            RemoteRegion::<u64>::from_bytes(&other),
            InvalidInput,
            "not a region's ticket",
        );
    }
}

#[test]
fn a_ticket_keeps_its_element_type_and_bounds() -> TestResult {
    let good = unhex(TICKET);
    assert_fails(
        RemoteRegion::<f64>::from_bytes(&good),
        InvalidInput,
        "unsigned integers of 8 bytes, not for f64",
    );
    assert_fails(
        RemoteRegion::<i64>::from_bytes(&good),
        InvalidInput,
        "not for i64",
    );
    assert_fails(
        RemoteRegion::<u8>::from_bytes(&good),
        InvalidInput,
        "not for u8",
    );

    let ticket = RemoteRegion::<u64>::from_bytes(&good)?;
    let tail = ticket.slice(1..)?;
    assert_eq!(
        (tail.address(), tail.len(), tail.cast::<u16>()?.len()),
        (0x1008, 2, 8)
    );
    assert_eq!(RemoteRegion::from_bytes(&tail.to_bytes())?, tail);
    assert_fails(
        tail.slice(..3),
        InvalidInput,
        "0..3 is not within the 2 elements",
    );
    assert_fails(tail.slice(..=usize::MAX), InvalidInput, "not within");
    assert_fails(
        ticket.cast::<u8>()?.slice(1..9)?.cast::<u64>(),
        InvalidInput,
        "aligned",
    );
    assert_fails(ticket.cast::<u128>(), InvalidInput, "whole");
    assert_fails(
        RemoteRegion::<u64>::from_raw_parts(u64::MAX - 7, 0, 2, BOTH),
        InvalidInput,
        "last address",
    );
    assert_fails(
        RemoteRegion::<u64>::from_raw_parts(0, 0, usize::MAX, BOTH),
        InvalidInput,
        "do not fit",
    );
    assert_fails(
        RemoteRegion::<u64>::from_raw_parts(0, 0, 1, Access::from_bits_retain(1)),
        InvalidInput,
        "unknown",
    );
    assert!(!format!("{ticket:?}").contains(&ticket.key().to_string()));
    Ok(())
}

#[test]
fn serde_carries_the_same_bytes_and_checks_them() -> TestResult {
    let ticket = RemoteRegion::<u64>::from_bytes(&unhex(TICKET))?;
    let json = serde_json::to_string(&ticket)?;
    assert_eq!(json, serde_json::to_string(&unhex(TICKET))?);
    assert_eq!(serde_json::from_str::<RemoteRegion<u64>>(&json)?, ticket);
    assert_contains(
        serde_json::from_str::<RemoteRegion<f64>>(&json).unwrap_err(),
        "not for f64",
    );
    assert_contains(
        serde_json::from_str::<RemoteRegion<u64>>(&json.replace("239", "238")).unwrap_err(),
        "damaged",
    );
    Ok(())
}

#[test]
fn a_ticket_can_be_rebuilt_from_what_a_c_program_exchanges() {
    each_pair(Caps::RMA, |Pair { a, b, to_b, .. }| {
        let region = exposed(b, vec![1_u32, 2, 3])?;
        // SAFETY: the region is open.
        let key = unsafe { sys::fi_mr_key(region.as_raw()) };
        let is_virtual = b.info().mr_mode().contains(MrMode::VIRT_ADDR);
        let address = if is_virtual {
            region.memory().as_ptr().addr() as u64
        } else {
            0
        };
        assert_eq!(
            (region.remote().address(), region.remote().key()),
            (address, key)
        );
        let rebuilt = RemoteRegion::<u32>::from_raw_parts(address + 4, key, 2, BOTH)?;
        assert_eq!(a.read(*to_b, vec![0; 2], &rebuilt).wait()?, [2, 3]);
        Ok(())
    });
}

#[test]
fn keys_that_the_library_chooses_never_repeat() {
    on(&["tcp", "sockets", "shm"], Caps::RMA, |info| {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        let mut keys = std::collections::HashSet::new();
        for _ in 0..1000 {
            assert!(keys.insert(exposed(&endpoint, vec![0_u8])?.remote().key()));
        }
        Ok(())
    });
}
