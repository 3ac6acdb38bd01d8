// Cooperative matrices: (M x DEPTH) times (DEPTH x N) in 16 bits, summed in f32.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#ifdef BFLOAT
#extension GL_EXT_bfloat16 : require
#define narrow_t bfloat16_t
#define NARROW_TYPE BF16
#else
#define narrow_t float16_t
#define NARROW_TYPE F16
#endif

layout(constant_id = 40) const uint M = 16;
layout(constant_id = 41) const uint N = 16;
layout(constant_id = 42) const uint DEPTH = 16;

#define Left coopmat<narrow_t, gl_ScopeSubgroup, M, DEPTH, gl_MatrixUseA>
#define Right coopmat<narrow_t, gl_ScopeSubgroup, DEPTH, N, gl_MatrixUseB>
#define Product coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
