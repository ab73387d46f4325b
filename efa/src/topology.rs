//! Which EFA devices are nearest to which GPU, by sysfs.

use crate::{device, invalid};
use libfabric::{Error, ErrorKind, Hints, Info, PciAddress, Result};
use std::{
    collections::BTreeMap,
    env, fs, io,
    path::{Path, PathBuf},
};

const AMAZON: u32 = 0x1d0f;
const GPU_VENDORS: [u32; 2] = [0x10de, 0x1002];
/// PCI base classes: display controllers, and processing accelerators.
const GPU_CLASSES: [u32; 2] = [0x03, 0x12];

/// A machine's EFA devices, in groups that each serve one GPU.
///
/// A GPU gets the devices with which it shares the most PCI bridges, or failing that its NUMA node.
/// GPUs that are equally near the same devices divide them evenly, and share them if there are too
/// few. The devices that no GPU gets form one group for each NUMA node.
///
/// ```
/// for group in efa::Topology::discover()?.groups() {
///     println!("GPU {:?} on node {:?}: {:?}", group.gpu(), group.numa_node(), group.device_names());
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology(Vec<NicGroup>);

/// The EFA devices to use together, as [`Rails`](crate::Rails).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NicGroup {
    gpu: Option<PciAddress>,
    numa_node: Option<u32>,
    devices: Vec<String>,
}

/// A PCI function.
struct Function {
    name: String,
    address: PciAddress,
    /// Under `devices`, with a folder for each bridge above it.
    path: PathBuf,
    numa_node: Option<u32>,
}

impl Topology {
    /// Reads `/sys`, or `$SYSFS_PATH` as libibverbs does. It does not initialise libfabric.
    pub fn discover() -> Result<Self> {
        Self::from_sysfs(default_root())
    }

    /// Reads the sysfs at `root`.
    pub fn from_sysfs(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        fs::read_dir(root).map_err(|error| unreadable(root, &error))?;
        let mut nics = functions(&root.join("class/infiniband"), "device")?;
        nics.retain(|nic| hexadecimal(&nic.path, "vendor") == Some(AMAZON));
        let mut gpus = functions(&root.join("bus/pci/devices"), "")?;
        gpus.retain(|gpu| {
            hexadecimal(&gpu.path, "vendor").is_some_and(|vendor| GPU_VENDORS.contains(&vendor))
                && hexadecimal(&gpu.path, "class")
                    .is_some_and(|class| GPU_CLASSES.contains(&(class >> 16)))
        });
        Ok(Self(group(&nics, &gpus)))
    }

    /// The groups of the GPUs, by PCI address, then those of no GPU. There is none on a machine
    /// without EFA.
    pub fn groups(&self) -> &[NicGroup] {
        &self.0
    }

    /// The group of the GPU at this address.
    pub fn of_gpu(&self, gpu: PciAddress) -> Result<&NicGroup> {
        self.0
            .iter()
            .find(|group| group.gpu == Some(gpu))
            .ok_or_else(|| match self.0.is_empty() {
                true => Error::new(ErrorKind::NoMatch, "no EFA device: the kernel lists none"),
                false => invalid(format!("there is no GPU at {gpu}")),
            })
    }
}

impl NicGroup {
    /// The GPU that the group serves.
    pub fn gpu(&self) -> Option<PciAddress> {
        self.gpu
    }

    /// The NUMA node of the group's first device, where the threads that use it should run.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The devices' [names](crate::Device::name), by PCI address; at least one.
    pub fn device_names(&self) -> &[String] {
        &self.devices
    }

    /// The best match for `hints` on each of the devices, for [`Rails::open`](crate::Rails::open).
    #[track_caller]
    pub fn infos(&self, hints: &Hints) -> Result<Vec<Info>> {
        let found = device::query(hints)?;
        let best = |name: &String| {
            let info = found
                .iter()
                .find(|info| info.nic().and_then(|nic| nic.name()) == Some(name));
            info.cloned().ok_or_else(|| {
                Error::new(
                    ErrorKind::NoMatch,
                    format!("the hints match nothing on {name}"),
                )
            })
        };
        self.devices.iter().map(best).collect()
    }
}

fn group(nics: &[Function], gpus: &[Function]) -> Vec<NicGroup> {
    let new = |gpu, members: &[usize]| NicGroup {
        gpu,
        numa_node: nics[members[0]].numa_node,
        devices: members.iter().map(|&nic| nics[nic].name.clone()).collect(),
    };
    let mut rivals: BTreeMap<Vec<usize>, Vec<PciAddress>> = BTreeMap::new();
    for gpu in gpus {
        let Some(best) = nics.iter().map(|nic| gpu.nearness(nic)).max() else {
            break;
        };
        let nearest = (0..nics.len()).filter(|&nic| gpu.nearness(&nics[nic]) == best);
        rivals
            .entry(nearest.collect())
            .or_default()
            .push(gpu.address);
    }
    let mut groups = Vec::new();
    for (nearest, gpus) in &rivals {
        for (place, &gpu) in gpus.iter().enumerate() {
            let [start, end] = [place, place + 1].map(|place| place * nearest.len() / gpus.len());
            groups.push(new(Some(gpu), &nearest[start..end.max(start + 1)]));
        }
    }
    groups.sort_by_key(|group| group.gpu);

    let mut left: BTreeMap<Option<u32>, Vec<usize>> = BTreeMap::new();
    for nic in (0..nics.len()).filter(|nic| !rivals.keys().any(|nearest| nearest.contains(nic))) {
        left.entry(nics[nic].numa_node).or_default().push(nic);
    }
    groups.extend(left.values().map(|members| new(None, members)));
    groups
}

impl Function {
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let shared = self
            .path
            .components()
            .zip(other.path.components())
            .take_while(|(a, b)| a == b)
            .count();
        (shared, self.numa_node == other.numa_node)
    }
}

pub(crate) fn default_root() -> PathBuf {
    env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from)
}

pub(crate) fn numa_node_of(root: &Path, address: PciAddress) -> Option<u32> {
    numa_node(&root.join(format!("bus/pci/devices/{address}")))
}

/// The PCI functions that `link` leads to from the entries of `folder`, by address.
fn functions(folder: &Path, link: &str) -> Result<Vec<Function>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| unreadable(folder, &error))?,
    };
    // Software devices are on no bus, and a device can go away while it is read.
    let describe = |entry: fs::DirEntry| {
        let path = entry.path().join(link).canonicalize().ok()?;
        let address = path.file_name()?.to_str()?.parse().ok()?;
        Some(Function {
            name: entry.file_name().into_string().ok()?,
            address,
            numa_node: numa_node(&path),
            path,
        })
    };
    let mut found: Vec<_> = entries.flatten().filter_map(describe).collect();
    found.sort_by_key(|function| function.address);
    Ok(found)
}

/// The kernel writes -1 for none.
fn numa_node(function: &Path) -> Option<u32> {
    fs::read_to_string(function.join("numa_node"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn hexadecimal(function: &Path, attribute: &str) -> Option<u32> {
    u32::from_str_radix(
        fs::read_to_string(function.join(attribute))
            .ok()?
            .trim()
            .strip_prefix("0x")?,
        16,
    )
    .ok()
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    invalid(format!("cannot read sysfs at {}: {error}", path.display()))
}
