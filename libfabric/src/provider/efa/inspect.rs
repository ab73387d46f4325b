//! Reading the provider's private structures, whose layout is a guess until what is found there bears it out.

use bytemuck::Pod;
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use std::{fs::File, io::IoSliceMut, os::unix::fs::FileExt};

pub(super) const WORD: usize = size_of::<usize>();

/// Reads this process's memory through the kernel, so that a wrong address is `None` and no crash.
pub(super) fn read<T: Pod>(address: usize) -> Option<T> {
    let mut value = T::zeroed();
    let bytes = bytemuck::bytes_of_mut(&mut value);
    let from = RemoteIoVec { base: address, len: bytes.len() };
    match process_vm_readv(Pid::this(), &mut [IoSliceMut::new(bytes)], &[from]) {
        Ok(len) if len == from.len => {}
        Ok(_) | Err(nix::Error::EFAULT) => return None,
        // Some containers forbid that call.
        Err(_) => File::open("/proc/self/mem").ok()?.read_exact_at(bytes, address as u64).ok()?,
    }
    Some(value)
}
