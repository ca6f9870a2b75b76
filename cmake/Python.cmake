# The extension module. A development build writes it into the source tree's package.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# DLPack's header, from the Python package of its maintainers. Distributions carry too old a one.
execute_process(COMMAND ${Python_EXECUTABLE} -c
                        "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
                OUTPUT_VARIABLE tvm_ffi_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(FOVEAL_DLPACK_INCLUDE_DIR dlpack/dlpack.h PATHS ${tvm_ffi_dir}/include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN foveal
                    ${binding_sources})
target_include_directories(_core SYSTEM PRIVATE ${FOVEAL_DLPACK_INCLUDE_DIR})
target_compile_definitions(_core PRIVATE ${FOVEAL_BUILD_DEFINITIONS})
target_link_libraries(_core PRIVATE foveal foveal_internal)
# The static CUDA runtime must not meet the one that PyTorch loads.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION foveal COMPONENT python)
  # The wheel brings GCC's OpenMP runtime under its usual name. PyTorch's copy has the same name, so
  # whichever is loaded first serves both, and they share one pool of threads.
  if(OpenMP_gomp_LIBRARY)
    file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
    install(FILES ${gomp} DESTINATION foveal/lib RENAME libgomp.so.1 COMPONENT python)
    set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  endif()
else()
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                         ${PROJECT_SOURCE_DIR}/python/foveal)
endif()
