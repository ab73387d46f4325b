//! Flags, and every other value that is read from text, after one byte that picks the type.
#![no_main]

#[path = "../../../src/size.rs"]
mod size;

use libfabric::*;
use std::{fmt, str::FromStr};

fn check<T: FromStr<Err = Error> + fmt::Display + fmt::Debug + PartialEq>(text: &str) {
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse::<T>().unwrap(), value),
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput),
    }
}

fn check_size(text: &str) {
    if let Ok(bytes) = size::parse(text) {
        assert!(bytes <= size::LARGEST);
        assert_eq!(size::parse(&size::show(bytes)), Ok(bytes));
    }
}

const CHECKS: &[fn(&str)] = &[
    check::<AddressFormat>,
    check::<AddressVectorType>,
    check::<Caps>,
    check::<EndpointType>,
    check::<Limit>,
    check::<LinkState>,
    check::<Mode>,
    check::<MrMode>,
    check::<OpFlags>,
    check::<Order>,
    check::<ParameterType>,
    check::<PciAddress>,
    check::<ProgressModel>,
    check::<Protocol>,
    check::<ResourceManagement>,
    check::<ThreadingModel>,
    check::<TrafficClass>,
    check::<Version>,
    check_size,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, text)) = bytes.split_first() {
        CHECKS[usize::from(choice) % CHECKS.len()](&String::from_utf8_lossy(text));
    }
});
