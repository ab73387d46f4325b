//! An accelerator's memory, stood in for by pages that end the process if the host touches them.

use crate::*;
use std::{fs::File, ptr, sync::Arc};

const LEN: usize = 4096;
const DEVICES: [Accelerator; 5] = [
    Accelerator::Cuda(0),
    Accelerator::Rocm(0),
    Accelerator::LevelZero {
        driver: 0,
        device: 0,
    },
    Accelerator::Neuron(0),
    Accelerator::SynapseAi(0),
];

/// Each device's memory, plain and as a dma-buf.
fn untouchable(owner: &Arc<()>) -> Vec<Memory<u64>> {
    // SAFETY: the kernel chooses the address.
    let page = unsafe {
        libc::mmap(
            ptr::null_mut(),
            LEN,
            libc::PROT_NONE,
            libc::MAP_PRIVATE | libc::MAP_ANON,
            -1,
            0,
        )
    };
    assert_ne!(page, libc::MAP_FAILED);
    let start = ptr::NonNull::new(page.cast()).expect("it is mapped");
    let descriptor = || File::open("/dev/null").expect("it opens").into();
    // SAFETY: the page is never unmapped, and no driver is there to use it.
    let both = |device| unsafe {
        let plain = Memory::from_accelerator(start, LEN / 8, device, owner.clone());
        [
            plain,
            Memory::from_dmabuf(start, LEN / 8, device, descriptor(), 0, owner.clone()),
        ]
    };
    DEVICES.into_iter().flat_map(both).collect()
}

#[test]
fn the_host_never_touches_it() {
    let owner = Arc::new(());
    for mut memory in untouchable(&owner) {
        let refused = |result: Result<()>| {
            assert_fails(result, ErrorKind::Unsupported, "the host cannot touch")
        };
        assert!(memory.accelerator().is_some());
        refused(memory.read(0, &mut [0]));
        refused(memory.write(0, &[0]));
        refused(memory.to_vec(..).map(drop));
        refused(memory.as_atomic().map(drop));
        refused(memory.cast::<u8>().and_then(|bytes| bytes.write(0, &[0])));
        // SAFETY: nothing else uses the memory.
        refused(unsafe {
            memory
                .as_slice()
                .map(drop)
                .or(memory.as_mut_slice().map(drop))
        });
    }
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn without_its_driver_it_is_unsupported() {
    let mut infos: Vec<_> = providers()
        .iter()
        .map(|name| info(name, Caps::RMA))
        .collect();
    // Providers offer FI_HMEM whether or not any driver has loaded.
    infos.extend(
        providers()
            .iter()
            .filter_map(|name| hints(name).caps(Caps::RMA | Caps::HMEM).first().ok()),
    );
    for info in infos {
        println!("on {info}, with {}", info.caps());
        let owner = Arc::new(());
        let pair = Pair::open(&info).expect("it opens");
        for memory in untouchable(&owner) {
            assert_fails(
                MemoryRegion::new(&pair.b, &memory, BOTH),
                ErrorKind::Unsupported,
                "",
            );
        }
        assert_eq!(Arc::strong_count(&owner), 1);
        transfers::sizes(&pair, &[8, 100_000])
            .and_then(|()| transfers::buffers(&pair))
            .expect("host memory works");
    }
}
