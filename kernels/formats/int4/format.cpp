#include "formats/pieces/format.h"

#include "formats/int4/abi.h"

namespace pytk::integer4 {
namespace {

const PieceFormat formats[] = {PieceFormat(g32),     PieceFormat(g64),     PieceFormat(g128),
                               PieceFormat(g32_fp8), PieceFormat(g64_fp8), PieceFormat(g128_fp8)};

}  // namespace
}  // namespace pytk::integer4
