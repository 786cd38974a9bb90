#include "binding/python/bound.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "binding/call/aliasing.h"
#include "binding/python/arguments.h"
#include "binding/runtime/tensor_map.h"

namespace pytk {
namespace {

using Extents = std::array<int64_t, 4>;

class GlobalsBuffer {
 public:
  explicit GlobalsBuffer(int bytes) { std::memset(bytes_, 0, bytes); }

  // Integers are little-endian, so their first bytes are a narrower integer.
  template <class T>
  void put(int offset, const T& value, int bytes = sizeof(T)) {
    std::memcpy(bytes_ + offset, &value, bytes);
  }
  const void* data() const { return bytes_; }

 private:
  alignas(128) char bytes_[max_globals_bytes];
};

void put_integer(GlobalsBuffer& globals, const BoundMember& member, PyObject* object) {
  if (!is_number(object, "Integral"))
    fail<TypeError>(member.name, " must be an int; got ", Py_TYPE(object)->tp_name);
  const bool is_signed = member.kind == BoundMember::integer;
  const int64_t most = ~uint64_t{0} >> std::max(1, 64 - 8 * member.bytes + is_signed);
  const int64_t least = is_signed ? -most - 1 : 0;
  int overflowed;
  const int64_t value = PyLong_AsLongLongAndOverflow(torch::own(PyNumber_Index(object)).get(), &overflowed);
  if (overflowed || value < least || value > most)
    fail<ValueError>(member.name, " must be from ", least, " to ", most, "; got ", torch::repr(object));
  globals.put(member.offset, value, member.bytes);
}

void put_scalar(GlobalsBuffer& globals, const BoundMember& member, PyObject* object) {
  if (member.kind == BoundMember::flag) return globals.put(member.offset, read_flag(object, member.name));
  if (member.kind != BoundMember::real) return put_integer(globals, member, object);
  if (!is_number(object, "Real"))
    fail<TypeError>(member.name, " must be a number; got ", Py_TYPE(object)->tp_name);
  if (member.bytes == sizeof(float)) {
    Scale number;
    read_scale(object, member.name, number);
    return globals.put(member.offset, number.value);
  }
  const double value = PyFloat_AsDouble(object);
  if (PyErr_Occurred()) throw PythonError{};
  globals.put(member.offset, value);
}

// A tensor's dimensions are the last ones of its gl.
Extents read_extents(const BoundMember& member, const Tensor& tensor) {
  Extents extents{1, 1, 1, 1};
  bool fits = tensor.dims() <= 4;
  std::string wanted;
  for (int dim = 0; dim < 4; ++dim) {
    const int size = member.sizes[dim];
    if (4 - dim <= tensor.dims()) extents[dim] = tensor.sizes[dim - 4];
    fits &= size < 0 || size == extents[dim];
    wanted += text(dim ? ", " : "", size < 0 ? "any" : text(size));
  }
  if (!fits) {
    fail<ValueError>(tensor.name, " has shape ", tensor.sizes.str(), ", but its gl is [", wanted,
                     "], where leading ones may be left out");
  }
  return extents;
}

void check_layout(const BoundMember& member, const Tensor& tensor) {
  const int bytes = size_of(tensor.type);
  if (tensor.numel() > std::numeric_limits<int>::max()) {
    fail<ValueError>(tensor.name, " of shape ", tensor.sizes.str(),
                     " is too large: a gl counts its elements in an int");
  }
  if (tensor.negated || tensor.fold(0, tensor.dims()).value_or(-1) != (tensor.numel() > 1)) {
    fail<ValueError>(tensor.name, " must be contiguous, since a gl has no strides; it has shape ",
                     tensor.sizes.str(), " and strides ", tensor.strides.str(),
                     tensor.negated ? ", and is lazily negated" : "");
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16 && (member.map_count || tensor.numel() > 1))
    fail<ValueError>(tensor.name, " must start on a multiple of 16 bytes, as a fresh tensor does");
  const int64_t cols = tensor.dims() ? tensor.sizes[-1] : 1;
  for (const BoundMap& map : std::span(member.maps, member.map_count)) {
    const int multiple = std::max(map.swizzle_bytes, 16) / bytes;
    if (cols % multiple == 0) continue;
    fail<ValueError>(tensor.name, " has ", cols, " columns; they must be a multiple of ", multiple,
                     map.swizzle_bytes ? ", or ThunderKittens' tensor map would run on into the next row"
                                       : ", since TMA needs rows of whole 16 bytes");
  }
}

// The maps that ThunderKittens' copies expect. A tile's columns are divided into strips of the swizzle's
// width.
CUtensorMap kittens_map(const BoundMap& map, const Tensor& tensor, const Extents& extents) {
  const int bytes = size_of(tensor.type);
  const auto axis = [&](int dim, int box) {
    int64_t stride = bytes;
    for (int inner = dim + 1; inner < 4; ++inner) stride *= extents[inner];
    return MapAxis{extents[dim], stride, box};
  };
  if (map.axis < 0)
    return encode_axes(tensor.data, tensor.type, {axis(3, map.cols), axis(2, 1), axis(1, 1), axis(0, 1)}, 0);
  const int strip = map.swizzle_bytes / bytes;
  return encode_axes(tensor.data, tensor.type,
                     {{strip, bytes, strip},
                      axis(map.axis, map.rows),
                      {extents[3] / strip, map.swizzle_bytes, map.cols / strip},
                      axis(map.axis == 2 ? 1 : 2, 1),
                      axis(map.axis == 0 ? 1 : 0, 1)},
                     map.swizzle_bytes);
}

struct BoundTensor : Tensor {
  const BoundMember* member;
  Extents extents;
  bool written;
};

void put_tensor(GlobalsBuffer& globals, const BoundTensor& tensor) {
  const BoundMember& member = *tensor.member;
  globals.put(member.offset + member.data_offset, tensor.data);
  for (int dim = 0; dim < 4; ++dim) {
    if (member.sizes[dim] < 0) globals.put(member.offset + member.size_offsets[dim], tensor.extents[dim]);
  }
  for (const BoundMap& map : std::span(member.maps, member.map_count))
    globals.put(member.offset + map.offset, kittens_map(map, tensor, tensor.extents));
}

BoundTensor read_member(const BoundMember& member, PyObject* object, bool written) {
  const Tensor tensor = torch::read_tensor(object, member.name);
  if (tensor.type != member.type)
    fail<TypeError>(member.name, " must be torch.", torch_name(member.type), "; got ", tensor.type_str());
  const Extents extents = read_extents(member, tensor);
  if (tensor.numel()) check_layout(member, tensor);
  return {tensor, &member, extents, written};
}

// Returns whether there is anything to write.
bool check_together(const std::vector<BoundTensor>& tensors) {
  const bool has_work = std::ranges::any_of(tensors, [](const auto& t) { return t.written && t.numel(); });
  for (const BoundTensor& tensor : tensors) {
    if (tensor.place != tensors[0].place) {
      fail<ValueError>(tensor.name, " is on ", tensor.place.str(), "; it must be on ", tensors[0].name,
                       "'s device, ", tensors[0].place.str());
    }
    if (has_work && tensor.numel() == 0)
      fail<ValueError>(tensor.name, " is empty (shape ", tensor.sizes.str(), "), which a gl cannot describe");
  }
  for (const BoundTensor& tensor : tensors) {
    if (!tensor.written) continue;
    check_own_memory(tensor);
    for (const BoundTensor& other : tensors) {
      if (&other != &tensor) check_apart(tensor, other);
    }
  }
  return has_work;
}

}  // namespace

void launch_bound(const JitUnit& unit, const BoundCall& call) {
  const Kernel& kernel = unit.kernels.front();
  const BoundGlobals& described = unit.globals;
  if (int(call.arguments.size()) != described.member_count)
    fail<TypeError>(kernel.info.name, " takes ", described.member_count, " arguments");
  GlobalsBuffer globals(described.bytes);
  std::vector<BoundTensor> tensors;
  for (int i = 0; i < described.member_count; ++i) {
    const BoundMember& member = unit.members[i];
    if (member.kind == BoundMember::tensor) {
      tensors.push_back(read_member(member, call.arguments[i], i >= call.first_output));
    } else {
      put_scalar(globals, member, call.arguments[i]);
    }
  }
  if (call.grid && (*call.grid)[0] % described.cluster_size) {
    fail<ValueError>("grid has ", (*call.grid)[0], " blocks along x; they must fill clusters of ",
                     described.cluster_size);
  }
  if (!check_together(tensors) || tensors[0].place.kind == Place::meta) return;
  const Device* device = hopper_of(tensors[0]);
  if (!device) {
    fail<ValueError>(tensors[0].name, " is on ", tensors[0].place.str(),
                     "; a ThunderKittens kernel runs only on a Hopper GPU");
  }

  const DeviceGuard guard(*device);
  for (const BoundTensor& tensor : tensors) put_tensor(globals, tensor);
  const auto [x, y, z] =
      call.grid ? *call.grid : std::array{kernel.resident_blocks(*device, described.cluster_size), 1, 1};
  for (int i = call.first_output; i < described.member_count; ++i) torch::mark_written(call.arguments[i]);
  kernel.launch(*device, torch::current_stream(device->ordinal),
                {.blocks = x,
                 .cluster_size = described.cluster_size,
                 .overlaps_previous = described.overlaps_previous,
                 .blocks_y = y,
                 .blocks_z = z},
                globals.data());
}

}  // namespace pytk
