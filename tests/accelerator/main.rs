//! Transfers in an accelerator's memory, through the real shm provider and a double of the driver.
//! `scripts/test-intel` runs these.

use libfabric::*;
use std::{ffi::CStr, fs::File, ptr::NonNull};
use support::*;

const DEVICE: Accelerator = Accelerator::Cuda(0);

/// # Safety
/// `F` is the type of that function of `cuda.c`.
unsafe fn driver<F>(name: &CStr) -> F {
    // SAFETY: the name is terminated, and the caller vouches for the type.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        assert!(!function.is_null(), "the driver's double is not loaded");
        std::mem::transmute_copy(&function)
    }
}

struct Allocation {
    start: NonNull<u8>,
    memory: Memory,
}

type Copy = unsafe extern "C" fn(u64, *mut u8, *const u8, usize) -> i32;

impl Allocation {
    fn with(bytes: &[u8], as_dmabuf: bool) -> Self {
        type Allocate = extern "C" fn(usize) -> Option<NonNull<u8>>;
        let len = bytes.len();
        // SAFETY: the allocation has `len` bytes, and is never freed. shm takes a
        // dma-buf's addresses, and never its descriptor.
        unsafe {
            let start = driver::<Allocate>(c"device_allocate")(len).expect("the device has room");
            driver::<Copy>(c"cuda_copy_to_dev")(0, start.as_ptr(), bytes.as_ptr(), len);
            let memory = if as_dmabuf {
                let descriptor = File::open("/dev/null").expect("it opens").into();
                Memory::from_dmabuf(start, len, DEVICE, descriptor, 0, ())
            } else {
                Memory::from_accelerator(start, len, DEVICE, ())
            };
            Self { start, memory }
        }
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.memory.len()];
        // SAFETY: both have that length.
        unsafe {
            driver::<Copy>(c"cuda_copy_to_dev")(
                0,
                bytes.as_mut_ptr(),
                self.start.as_ptr(),
                bytes.len(),
            )
        };
        bytes
    }
}

fn transfers(as_dmabuf: bool) -> TestResult {
    let caps = Caps::MSG | Caps::RMA | Caps::HMEM;
    let Pair { a, b, to_b, .. } = Pair::open(&info("shm", caps))?;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    for len in [8, 5000, 100_000, 1 << 20] {
        println!("{len} bytes");
        let [here, there] = [1, 2].map(|seed| Allocation::with(&pattern(len, seed), as_dmabuf));
        let ours = MemoryRegion::new(&a, &here.memory, Access::empty())?;
        let theirs = MemoryRegion::new(&b, &there.memory, access)?;
        // SAFETY: shm's region is a `struct ofi_mr`, whose eighth word is its flags.
        let flags = unsafe { *theirs.as_raw().cast::<u64>().add(7) };
        assert_ne!(flags & sys::FI_HMEM_DEVICE_ONLY, 0);

        let incoming = b.recv(theirs.slice(..)?).post()?;
        a.send(to_b, ours.slice(..)?).post()?.wait_timeout(LONG)?;
        assert_eq!(incoming.wait_timeout(LONG)?.byte_len(), len);
        assert!(there.bytes() == pattern(len, 1), "device to device");

        let incoming = b.recv(theirs.slice(..)?).post()?;
        a.send(to_b, pattern(len, 3)).post()?.wait_timeout(LONG)?;
        incoming.wait_timeout(LONG)?;
        assert!(there.bytes() == pattern(len, 3), "host to device");

        let incoming = b.recv(vec![0u8; len]).post()?;
        a.send(to_b, ours.slice(..)?).post()?.wait_timeout(LONG)?;
        assert!(
            incoming.wait_timeout(LONG)?.message() == pattern(len, 1),
            "device to host"
        );

        let remote = theirs.remote();
        a.write(to_b, ours.slice(..)?, &remote)
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        assert!(there.bytes() == pattern(len, 1), "written from the device");
        a.write(to_b, pattern(len, 4), &remote)
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        a.read(to_b, ours.slice(..)?, &remote)
            .post()?
            .wait_timeout(LONG)?;
        assert!(here.bytes() == pattern(len, 4), "read into the device");
    }
    Ok(())
}

#[test]
#[ignore = "needs the double of the driver: run scripts/test-intel"]
fn by_address() -> TestResult {
    transfers(false)
}

#[test]
#[ignore = "needs the double of the driver: run scripts/test-intel"]
fn by_dmabuf() -> TestResult {
    transfers(true)
}
