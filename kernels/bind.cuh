// Turns a user's load-compute-finish template into a unit. It only describes the template's globals and
// launch; the binding checks the tensors and does the rest.
#pragma once

#include <kittens.cuh>
#include <lcf/lcf.cuh>

#include "abi/description.h"

// `gl` is no standard-layout type, but it has no virtual bases either.
#pragma nv_diag_suppress 1427

namespace pytk {

template <class T>
inline constexpr DType dtype_of = std::is_same_v<T, kittens::fp8e4m3>   ? DType::e4m3
                                  : std::is_same_v<T, kittens::fp8e5m2> ? DType::e5m2
                                  : std::is_same_v<T, char>             ? DType::int8
                                  : std::is_same_v<T, kittens::half>    ? DType::fp16
                                  : std::is_same_v<T, kittens::bf16>    ? DType::bf16
                                  : std::is_same_v<T, float>            ? DType::fp32
                                  : std::is_same_v<T, int>              ? DType::int32
                                                                        : DType::other;

template <class Maps>
constexpr void describe_maps(BoundMember& member, int offset) {
  if constexpr (requires { typename Maps::DESC; }) {
    using shared = typename Maps::DESC::T;
    static_assert(dtype_of<typename shared::dtype> != DType::other, "a tensor map has an unknown type");
    BoundMap& map = member.maps[member.map_count++];
    map = {.offset = offset + int(offsetof(Maps, tma_desc)), .axis = Maps::DESC::axis, .rows = 1};
    if constexpr (Maps::DESC::axis < 0) {
      map.cols = kittens::tma::detail::sv_tma_dim1<shared>;
    } else {
      static_assert(shared::rows <= 256, "TMA moves tiles of at most 256 rows");
      map.rows = shared::rows, map.cols = shared::cols, map.swizzle_bytes = shared::swizzle_bytes;
    }
    describe_maps<decltype(Maps::other_descs)>(member, offset + offsetof(Maps, other_descs));
  }
}

template <class T>
constexpr BoundMember describe_member(const char* name, int offset) {
  BoundMember member{.offset = offset, .bytes = sizeof(T)};
  if constexpr (kittens::ducks::gl::all<T>) {
    static_assert(dtype_of<typename T::dtype> != DType::other,
                  "a gl must hold fp8e4m3, fp8e5m2, char, half, bf16, float or int");
    static_assert(sizeof(T::tma_descs) < (BoundMember::most_maps + 2) * sizeof(CUtensorMap),
                  "a gl may have at most eight tensor maps");
    member = {{},
              offset,
              sizeof(T),
              BoundMember::tensor,
              dtype_of<typename T::dtype>,
              offsetof(T, raw_ptr),
              {T::__b__, T::__d__, T::__r__, T::__c__},
              {offsetof(T, batch_internal), offsetof(T, depth_internal), offsetof(T, rows_internal),
               offsetof(T, cols_internal)}};
    describe_maps<decltype(T::tma_descs)>(member, offsetof(T, tma_descs));
  } else {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8,
                  "a member of globals must be a gl, an integer, a bool, a float or a double");
    member.kind = std::is_same_v<T, bool>       ? BoundMember::flag
                  : std::is_floating_point_v<T> ? BoundMember::real
                  : std::is_signed_v<T>         ? BoundMember::integer
                                                : BoundMember::unsigned_integer;
  }
  for (int i = 0; name[i] && i + 1 < sizeof member.name; ++i) member.name[i] = name[i];
  return member;
}

template <size_t>
struct AnyMember {
  template <class T>
  operator T() const;
};

template <class Globals, size_t... Index>
constexpr bool takes_members(std::index_sequence<Index...>) {
  return requires { Globals{AnyMember<Index>{}...}; };
}

// Enough for the stages, and to reach the place where ThunderKittens' driver puts the finish block.
template <class Template>
constexpr int kittens_shared_bytes() {
  namespace detail = kittens::prototype::detail;
  using layout = kittens::prototype::complete_kittens_layout<typename Template::layout>;
  constexpr int scratch = ceil_div<int>(sizeof(typename layout::scratch_alloc_block_t), 1024) * 1024;
  constexpr int stages = detail::INPUT_PIPE_STAGES_v<Template> * sizeof(typename layout::input_alloc_block_t);
  return std::max(1024 + scratch + stages,
                  (detail::MAX_SHARED_MEMORY_v<Template> - 1024) / detail::NUM_BLOCKS_v<Template>);
}

template <class Template>
struct UnderKittensDriver {
  static constexpr int shared_bytes = kittens_shared_bytes<Template>();
  static constexpr bool overlaps_previous = false;
  static constexpr auto kernel() { return kittens::prototype::lcf::kernel<Template>; }
};

template <size_t Count>
struct BoundDescription {
  DescriptionHead head;
  KernelDescription kernel;
  BoundMember members[Count];
};

template <class Template, template <class> class Under, class... Members>
constexpr auto describe_bound(Members... members) {
  constexpr int Count = sizeof...(Members);
  namespace detail = kittens::prototype::detail;
  using globals = typename Template::layout::globals;
  static_assert(std::is_aggregate_v<globals>, "globals must be a plain struct, with no constructor");
  static_assert(!takes_members<globals>(std::make_index_sequence<Count + 1>{}),
                "globals has a member that the signature does not name");
  static_assert(sizeof(globals) <= max_globals_bytes, "globals are too large for a kernel's parameters");
  using driver = Under<pytk_entry<0, Template>>;
  static_assert(driver::shared_bytes <= 227 * 1024, "a block has at most 227 KB of shared memory");
  static_assert(detail::CLUSTER_BLOCKS_v<Template> <= 8, "a cluster has at most eight blocks");
  driver::kernel();
  return BoundDescription<Count>{
      {unit_abi_version,
       1,
       {sizeof(globals), detail::CLUSTER_BLOCKS_v<Template>, Count, driver::overlaps_previous}},
      {detail::NUM_THREADS_v<Template>, driver::shared_bytes, detail::NUM_BLOCKS_v<Template>},
      {members...}};
}

}  // namespace pytk
