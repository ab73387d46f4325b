//! Grouping, on generated trees that are shaped like AWS's machines.

use efa::Topology;
use libfabric::ErrorKind;
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use support::assert_fails;

struct Sysfs(PathBuf);

impl Sysfs {
    fn new(name: &str) -> Self {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join(format!("sysfs-{name}-{}", std::process::id()));
        for folder in ["class/infiniband", "bus/pci/devices"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        Self(root)
    }

    /// `place` is a root bus, the bridges below it, and the function.
    fn function(&self, place: &str, vendor: &str, class: &str, node: i32) -> PathBuf {
        let path = self.0.join("devices").join(place);
        fs::create_dir_all(&path).unwrap();
        for (name, value) in [
            ("vendor", vendor),
            ("class", class),
            ("numa_node", &node.to_string()),
        ] {
            fs::write(path.join(name), format!("{value}\n")).unwrap();
        }
        symlink(
            &path,
            self.0
                .join("bus/pci/devices")
                .join(path.file_name().unwrap()),
        )
        .unwrap();
        path
    }

    fn gpu(&self, place: &str, node: i32) {
        self.function(place, "0x10de", "0x030200", node);
    }

    fn nic(&self, name: &str, place: &str, vendor: &str, node: i32) {
        let class = self.0.join("class/infiniband").join(name);
        fs::create_dir(&class).unwrap();
        symlink(
            self.function(place, vendor, "0x020000", node),
            class.join("device"),
        )
        .unwrap();
    }

    fn efa(&self, name: &str, place: &str, node: i32) {
        self.nic(name, place, "0x1d0f", node);
    }

    /// Each as "GPU node devices".
    fn groups(&self) -> Vec<String> {
        let topology = Topology::from_sysfs(&self.0).unwrap();
        let describe = |group: &efa::NicGroup| {
            assert!(
                group
                    .gpu()
                    .is_none_or(|gpu| topology.of_gpu(gpu).unwrap() == group)
            );
            let gpu = group.gpu().map(|gpu| gpu.to_string());
            let node = group.numa_node().map(|node| node.to_string());
            format!(
                "{} {} {}",
                gpu.unwrap_or("-".into()),
                node.unwrap_or("-".into()),
                group.device_names().join(",")
            )
        };
        topology.groups().iter().map(describe).collect()
    }
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn on_a_p4d_two_gpus_share_each_device() {
    let sysfs = Sysfs::new("p4d");
    let mut expected = Vec::new();
    for (bus, node) in [("10", 0), ("20", 0), ("90", 1), ("a0", 1)] {
        sysfs.efa(
            &format!("rdma{bus}"),
            &format!("pci0000:{bus}/0000:{bus}:1b.0"),
            node,
        );
        for slot in ["1c", "1d"] {
            sysfs.gpu(&format!("pci0000:{bus}/0000:{bus}:{slot}.0"), node);
            expected.push(format!("0000:{bus}:{slot}.0 {node} rdma{bus}"));
        }
    }
    assert_eq!(sysfs.groups(), expected);
}

#[test]
fn on_a_p5_each_gpu_has_the_four_devices_of_its_switch() {
    let sysfs = Sysfs::new("p5");
    let mut expected = Vec::new();
    for switch in 0..8 {
        let root = 0x10 + 0x40 * (switch / 2);
        let bus = 0x12 + 0x40 * (switch / 2) + 0x10 * (switch % 2);
        let node = switch / 4;
        let above = format!(
            "pci0000:{root:x}/0000:{root:x}:0{}.0/0000:{bus:x}:00.0",
            switch % 2
        );
        let port = |port: i32| {
            format!(
                "{above}/0000:{:x}:0{port}.0/0000:{:x}:00.0",
                bus + 1,
                bus + 2 + port
            )
        };
        let names = [0, 1, 2, 3].map(|place| format!("rdmap{}s0", bus + 2 + place));
        for (place, name) in (0..).zip(&names) {
            sysfs.efa(name, &port(place), node);
        }
        sysfs.gpu(&port(4), node);
        expected.push(format!(
            "0000:{:x}:00.0 {node} {}",
            bus + 6,
            names.join(",")
        ));
    }
    // An NVSwitch is of a GPU's vendor, and is none.
    sysfs.function("pci0000:10/0000:10:1f.0", "0x10de", "0x068000", 0);
    assert_eq!(sysfs.groups(), expected);
}

#[test]
fn a_host_with_one_device_has_one_group() {
    let sysfs = Sysfs::new("one");
    assert_eq!(sysfs.groups(), [""; 0]);
    let nowhere = "0000:ff:00.0".parse().unwrap();
    assert_fails(
        Topology::from_sysfs(&sysfs.0).unwrap().of_gpu(nowhere),
        ErrorKind::NoMatch,
        "no EFA device",
    );

    sysfs.efa("rdmap0s6", "pci0000:00/0000:00:06.0", -1);
    sysfs.function("pci0000:00/0000:00:03.0", "0x1d0f", "0x030000", -1);
    sysfs.nic("mlx5_0", "pci0000:00/0000:00:07.0", "0x15b3", -1);
    fs::create_dir(sysfs.0.join("class/infiniband/rxe0")).unwrap();
    assert_eq!(sysfs.groups(), ["- - rdmap0s6"]);
    assert_fails(
        Topology::from_sysfs(&sysfs.0).unwrap().of_gpu(nowhere),
        ErrorKind::InvalidInput,
        "no GPU at 0000:ff",
    );
    assert_fails(
        Topology::from_sysfs(sysfs.0.join("absent")),
        ErrorKind::InvalidInput,
        "cannot read sysfs at",
    );
}

#[test]
fn on_a_flat_bus_gpus_divide_the_devices_of_their_node() {
    let sysfs = Sysfs::new("flat");
    for (slot, node) in [0, 0, 0, 0, 0, 1, 1].into_iter().enumerate() {
        sysfs.efa(
            &format!("e{slot}"),
            &format!("pci0000:00/0000:00:0{slot}.0"),
            node,
        );
    }
    sysfs.gpu("pci0000:00/0000:00:1a.0", 0);
    sysfs.gpu("pci0000:00/0000:00:1b.0", 0);
    assert_eq!(
        sysfs.groups(),
        [
            "0000:00:1a.0 0 e0,e1",
            "0000:00:1b.0 0 e2,e3,e4",
            "- 1 e5,e6"
        ]
    );
}
