"""A region at a reserved address. Only the physical memory comes and goes, so graphs stay valid."""

import weakref

import torch

from loopserve.ops.cuda.bindings import call, driver
from loopserve.worker.memory import Region, out_of_memory


def can_map(device: torch.device) -> bool:
    if driver is None:
        return False
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    try:
        return bool(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, device.index)))
    except RuntimeError:
        return False


class _Range:
    """The reservation. The tensors' storage keeps it alive, and it is freed after the last of them."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = device.index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = call(driver.cuMemGetAllocationGranularity, self._kind, minimum)
        self._size = -(-size // page) * page
        self._address = int(call(driver.cuMemAddressReserve, self._size, 0, 0, 0))
        weakref.finalize(self, _free, self._address, self._size, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }

    def map(self) -> None:
        access = driver.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        memory = call(driver.cuMemCreate, self._size, self._kind, 0)
        try:
            call(driver.cuMemMap, self._address, self._size, 0, memory, 0)
        finally:
            call(driver.cuMemRelease, memory)  # the mapping keeps it, so unmapping frees it
        try:
            call(driver.cuMemSetAccess, self._address, self._size, [access], 1)
        except BaseException:
            self.unmap()
            raise

    def unmap(self) -> None:
        call(driver.cuMemUnmap, self._address, self._size)


def _free(address: int, size: int, device: torch.device) -> None:
    status, memory = driver.cuMemRetainAllocationHandle(address)
    if status == driver.CUresult.CUDA_SUCCESS:  # still mapped: the engine was dropped without being closed
        driver.cuMemRelease(memory)
        torch.cuda.synchronize(device)
        driver.cuMemUnmap(address, size)
    driver.cuMemAddressFree(address, size)


class MappedRegion(Region):
    stable = True

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._range = _Range(size, device)
        self.restore()
        self.data = torch.as_tensor(self._range, device=device)

    def release(self) -> None:
        self._range.unmap()
        self.resident = False

    def restore(self) -> None:
        try:
            self._range.map()
        except MemoryError:
            raise out_of_memory(self._size, self._device) from None
        self.resident = True
