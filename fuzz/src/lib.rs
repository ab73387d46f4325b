//! What the targets share.

use libfabric::Address;

/// `body` as `to_bytes` would store it. A fuzzer cannot guess a checksum, and would otherwise never
/// get past it.
pub fn seal(magic: &[u8; 2], body: &[u8]) -> Vec<u8> {
    let mut bytes = [magic, &[1][..], body].concat();
    let hash = bytes.iter().fold(0x811c_9dc5_u32, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    bytes.extend(hash.to_le_bytes());
    bytes
}

/// The stored form of a rail group, with a sealed part for each piece of `bytes` between commas.
pub fn seal_rails(magic: &[u8; 2], part_magic: &[u8; 2], bytes: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = bytes
        .split(|&byte| byte == b',')
        .map(|body| seal(part_magic, body))
        .collect();
    let mut stored = [*magic, [1, parts.len() as u8]].concat();
    for part in parts {
        stored.extend((part.len() as u16).to_le_bytes());
        stored.extend(part);
    }
    stored
}

/// However an address was read, it comes back the same from each of its forms.
pub fn assert_round_trips(address: &Address) {
    assert!((1..=Address::MAX_RAW_LEN).contains(&address.as_raw_bytes().len()));
    assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), *address);
    assert_eq!(
        Address::from_raw_bytes(address.format(), address.as_raw_bytes()).unwrap(),
        *address
    );
    assert_eq!(address.to_string().parse::<Address>().unwrap(), *address);
    if let Some(socket) = address.socket_address() {
        assert_eq!(Address::from(socket), *address);
    }
    if let Ok(parts) = efa::Address::try_from(address) {
        assert_eq!(Address::from(parts), *address);
    }
}
