//! The stored forms of a region's ticket, and of a rail region's.
#![no_main]

use efa::RemoteRailRegion;
use fuzz::{seal, seal_rails};
use libfabric::{RemoteRegion, bytemuck::Pod};

fn check<T: Pod>(stored: &[u8]) {
    if let Ok(ticket) = RemoteRegion::<T>::from_bytes(stored) {
        assert_eq!(ticket.to_bytes(), stored);
        let end = ticket.slice(ticket.len()..).unwrap();
        assert_eq!(
            end.address() - ticket.address(),
            (ticket.len() * size_of::<T>()) as u64
        );
        assert_eq!(RemoteRegion::from_bytes(&end.to_bytes()).unwrap(), end);
        assert!(ticket.slice(..=ticket.len()).is_err());
        assert_eq!(ticket.cast::<u8>().unwrap().cast().unwrap(), ticket);
    }
    if let Ok(group) = RemoteRailRegion::<T>::from_bytes(stored) {
        assert_eq!(group.to_bytes(), stored);
        assert!(
            group
                .regions()
                .iter()
                .all(|ticket| ticket.len() == group.len())
        );
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for stored in [bytes, &seal(b"FR", bytes), &seal_rails(b"RR", b"FR", bytes)] {
        check::<u8>(stored);
        check::<i128>(stored);
        check::<f64>(stored);
        check::<[u16; 3]>(stored);
    }
});
