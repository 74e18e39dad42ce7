// MIGraphX's own passes, which the C API runs only for a GPU, applied to a saved program.
#include <fstream>
#include <iostream>

#include <migraphx/dead_code_elimination.hpp>
#include <migraphx/eliminate_data_type.hpp>
#include <migraphx/eliminate_identity.hpp>
#include <migraphx/eliminate_pad.hpp>
#include <migraphx/fuse_attention.hpp>
#include <migraphx/fuse_pointwise_reduce.hpp>
#include <migraphx/insert_pad.hpp>
#include <migraphx/instruction.hpp>
#include <migraphx/layout_convolution.hpp>
#include <migraphx/load_save.hpp>
#include <migraphx/normalize_ops.hpp>
#include <migraphx/optimize_module.hpp>
#include <migraphx/pass_manager.hpp>
#include <migraphx/propagate_precision.hpp>
#include <migraphx/rewrite_gelu.hpp>
#include <migraphx/rewrite_low_precision.hpp>
#include <migraphx/rewrite_pooling.hpp>
#include <migraphx/rewrite_reduce.hpp>
#include <migraphx/simplify_qdq.hpp>
#include <migraphx/simplify_reshapes.hpp>

using namespace migraphx;

// Rewrites the file, and lists its instructions' names in another. With `optimize`, it goes on from
// simplify_qdq through the gpu target's other rewrites that need no device.
extern "C" int simplify(const char* path, const char* listing, bool optimize)
try
{
    std::vector<pass> passes = {normalize_ops{}, simplify_qdq{}};
    if(optimize)
        passes.insert(passes.end(),
                      {eliminate_data_type{{shape::int64_type}, shape::float_type},
                       simplify_reshapes{},
                       eliminate_pad{},
                       rewrite_pooling{},
                       optimize_module{},
                       rewrite_low_precision{},
                       propagate_precision{},
                       optimize_module{}});
    program p = load(path);
    for(const auto& one : passes)
        run_passes(p, {one, dead_code_elimination{}});
    save(p, path);
    std::ofstream names(listing);
    for(const auto& instruction : *p.get_main_module())
        names << instruction.name() << "\n";
    return 0;
}
catch(const std::exception& error)
{
    std::cerr << error.what() << std::endl;
    return 1;
}

// Lists a program's instructions as the gpu target has them just before its MLIR fusion, which only
// ROCm's build has: the op, the bytes and type of its result, and the ops that are fused in it.
extern "C" int fuse(const char* path, const char* listing)
try
{
    const std::vector<pass> passes = {normalize_ops{},
                                      eliminate_identity{},
                                      simplify_qdq{},
                                      simplify_reshapes{},
                                      eliminate_pad{},
                                      insert_pad{{"convolution"}},
                                      rewrite_pooling{},
                                      rewrite_gelu{true},
                                      optimize_module{},
                                      layout_convolution{},
                                      rewrite_reduce{},
                                      rewrite_low_precision{},
                                      propagate_precision{},
                                      simplify_reshapes{.enable_op_shape_transform_op = true},
                                      fuse_attention{},
                                      optimize_module{},
                                      fuse_pointwise_reduce{}};
    program p = load(path);
    for(const auto& one : passes)
        run_passes(p, {one, dead_code_elimination{}});
    std::ofstream out(listing);
    for(const auto& instruction : *p.get_main_module())
    {
        const shape& result = instruction.get_shape();
        out << instruction.name() << " " << result.bytes() << " " << result.type_string();
        for(const module* body : instruction.module_inputs())
            for(const auto& inner : *body)
                out << (inner.name()[0] == '@' ? "" : " " + inner.name());
        out << "\n";
    }
    return 0;
}
catch(const std::exception& error)
{
    std::cerr << error.what() << std::endl;
    return 1;
}
