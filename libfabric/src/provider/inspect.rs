//! Reading a provider's private structures, whose layout is a guess until what is found there bears
//! it out.
//!
//! The kernel does the reading, so a wrong address is no crash. Only a structure that has been
//! checked this way is reached through a pointer.

use bytemuck::Pod;
use libfabric_sys as sys;
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use std::{fs::File, io::IoSliceMut, os::unix::fs::FileExt, ptr};

pub(super) const WORD: usize = size_of::<usize>();

pub(super) fn read<T: Pod>(address: usize) -> Option<T> {
    let mut value = T::zeroed();
    (copy(address, bytemuck::bytes_of_mut(&mut value)) == size_of::<T>()).then_some(value)
}

pub(super) fn word(address: usize) -> Option<usize> {
    read(address)
}

/// Up to `count` words; fewer where the memory ends.
pub(super) fn words(start: usize, count: usize) -> Vec<usize> {
    let mut words = vec![0; count];
    let len = copy(start, bytemuck::cast_slice_mut(&mut words));
    words.truncate(len / WORD);
    words
}

/// The provider's own object, where `FI_HOOK` has wrapped it. A wrapper is a `T`, and then a
/// pointer to what it wraps.
pub(super) fn beneath_hooks<T>(mut object: *mut T) -> *mut T {
    const _: () = assert!(std::mem::offset_of!(sys::fid, fclass) == 0);
    while let Some(inner) = word(object.addr() + size_of::<T>())
        .filter(|&inner| word(inner).is_some_and(|class| Some(class) == word(object.addr())))
    {
        object = ptr::with_exposed_provenance_mut(inner);
    }
    object
}

fn copy(address: usize, bytes: &mut [u8]) -> usize {
    let from = RemoteIoVec {
        base: address,
        len: bytes.len(),
    };
    match process_vm_readv(Pid::this(), &mut [IoSliceMut::new(bytes)], &[from]) {
        Ok(len) => len,
        Err(nix::Error::EFAULT) => 0,
        // Some containers forbid that call.
        Err(_) => File::open("/proc/self/mem")
            .and_then(|memory| memory.read_at(bytes, address as u64))
            .unwrap_or(0),
    }
}
