//! Packing a kernel's parameters, and launching it.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use tlx_abi::LaunchShape;

use super::function::Function;
use super::{Stream, tensor_map};
use crate::Result;
use crate::arguments::Value;
use crate::kernel::{Build, Order, Start};

/// A loaded kernel, and the storage of its parameters.
#[derive(Clone)]
pub(crate) struct Packed {
    function: Arc<Function>,
    shape: LaunchShape,
    /// One for each parameter, of which the driver copies as many bytes as the kernel declares. That of
    /// a tensor map is its address.
    words: Vec<[u8; 8]>,
    /// Each with the index of its parameter.
    maps: Vec<(usize, sys::CUtensorMap)>,
}

impl Packed {
    fn new(
        function: Arc<Function>,
        shape: LaunchShape,
        values: &[Value],
    ) -> Result<Self, DriverError> {
        let is_map = |value: &&Value| matches!(value, Value::TensorMap(_));
        let mut maps = Vec::with_capacity(values.iter().filter(is_map).count());
        let mut words = Vec::with_capacity(values.len());
        for value in values {
            words.push(match value {
                Value::Scalar(scalar) => scalar.padded_bytes(),
                Value::Pointer(address) => address.to_le_bytes(),
                Value::Watchdog => {
                    function.watchdog.as_ref().map_or(0, |words| words.address).to_le_bytes()
                }
                Value::TensorMap(map) => {
                    maps.push((words.len(), tensor_map::encode(map)?));
                    map.address().to_le_bytes()
                }
            });
        }
        Ok(Self { function, shape, words, maps })
    }

    fn set_address(&mut self, parameter: usize, address: u64) -> Result<(), DriverError> {
        let former = mem::replace(&mut self.words[parameter], address.to_le_bytes());
        match self.maps.iter_mut().find(|(its, _)| *its == parameter) {
            Some((_, map)) if former != address.to_le_bytes() => tensor_map::move_to(map, address),
            _ => Ok(()),
        }
    }

    fn pointers(&mut self) -> Vec<*mut c_void> {
        let mut pointers = Vec::from_iter(self.words.iter_mut().map(|it| ptr::from_mut(it).cast()));
        for (parameter, map) in &mut self.maps {
            pointers[*parameter] = ptr::from_mut(map).cast();
        }
        pointers
    }
}

impl Stream {
    /// Loads `build` if this GPU has not, and packs one of `values` for each of its parameters.
    pub fn pack(self, build: &Build, values: &[Value]) -> Result<Packed> {
        let _context = self.enter()?;
        let function = self.gpu.functions.get_or_load(self.gpu, build)?;
        self.gpu.check("encode a tensor map", Packed::new(function, build.bundle.launch, values))
    }

    /// Enqueues `packed`, after giving the parameters of these indices other `addresses`.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::launch`](crate::Kernel::launch).
    pub unsafe fn launch(
        self,
        mut packed: Packed,
        Start { grid, order }: Start,
        addresses: impl IntoIterator<Item = (usize, u64)>,
    ) -> Result<()> {
        let (gpu, shape) = (self.gpu, packed.shape);
        let _context = self.enter()?;
        for (parameter, address) in addresses {
            gpu.check("move a tensor map", packed.set_address(parameter, address))?;
        }
        let mut params = packed.pointers();
        let cluster = (shape.cluster != [1; 3]).then(|| cluster_attribute(shape.cluster));
        let overlap = (order == Order::Overlapping).then(overlap_attribute);
        let mut attributes = Vec::from_iter(cluster.into_iter().chain(overlap));
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: self.handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let Function { handle, watchdog } = &*packed.function;
        let mut enqueue = || {
            // SAFETY: `params` points to a value of each parameter that the bundle lists, and the
            // caller vouches for the bundle and for what its code does.
            let status = unsafe {
                sys::cuLaunchKernelEx(&config, *handle, params.as_mut_ptr(), ptr::null_mut())
            };
            gpu.check("launch a kernel", status.result())
        };
        match watchdog.as_ref().filter(|watchdog| watchdog.prints()) {
            Some(watchdog) => watchdog.print_after(|| enqueue().and_then(|()| self.synchronize())),
            None => enqueue(),
        }
    }
}

fn cluster_attribute([x, y, z]: [u32; 3]) -> sys::CUlaunchAttribute {
    let mut attribute = zeroed_attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    let value = &mut attribute.value;
    (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
    attribute
}

/// CUDA calls it programmatic dependent launch.
fn overlap_attribute() -> sys::CUlaunchAttribute {
    let mut attribute =
        zeroed_attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    attribute.value.programmaticStreamSerializationAllowed = 1;
    attribute
}

fn zeroed_attribute(id: AttributeId) -> sys::CUlaunchAttribute {
    // SAFETY: the union has a member of plain bytes, so zeros are a valid value.
    sys::CUlaunchAttribute { id, pad: [0; 4], value: unsafe { mem::zeroed() } }
}
