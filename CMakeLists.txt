# Builds the kernels ahead of time, for images without a compiler and for editors. With dnc_ext
# installed in the active Python:
#   cmake -S . -B build && cmake --build build -j && cmake --install build
# The flags mirror dnc_ext/ops/build/targets.py.
cmake_minimum_required(VERSION 3.25)
project(dnc_ext LANGUAGES CXX)

set(known_isas portable avx2 avx512 avx512_vnni avx512_bf16)
set(DNC_ISAS "" CACHE STRING "CPU libraries: some of ${known_isas}. Default: all that fit the target")
set(DNC_OPTIMIZE -O3 CACHE STRING "The kernels' optimisation flag")
option(DNC_CUDA "Build the CUDA library too, for CMAKE_CUDA_ARCHITECTURES" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP COMPONENTS CXX)

function(ask_python result code)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -P -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(pybind11_include "import pybind11; print(pybind11.get_include())")
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  ask_python(package "import dnc_ext; print(dnc_ext.__path__[0])")
  set(CMAKE_INSTALL_PREFIX "${package}" CACHE PATH "The dnc_ext package's folder" FORCE)
endif()

# A library is named by a hash of the sources, so the package never loads a stale one.
file(GLOB_RECURSE files CONFIGURE_DEPENDS csrc/*.cpp csrc/*.cu csrc/*.cuh csrc/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
foreach(file IN LISTS files)
  file(SHA256 "${file}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 digest "${hashes}")
string(SUBSTRING "${digest}" 0 16 digest)

add_library(bindings OBJECT csrc/bindings.cpp)
target_include_directories(bindings PRIVATE "${pybind11_include}")
target_link_libraries(bindings PRIVATE Python::Module)
target_compile_options(bindings PRIVATE -O1)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
file(GLOB convolutions CONFIGURE_DEPENDS csrc/cuda/conv_*.cu)
list(REMOVE_ITEM cuda_sources ${convolutions})

function(add_kernels name sources)
  Python_add_library(${name} MODULE WITH_SOABI ${sources} $<TARGET_OBJECTS:bindings>)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME "${name}-${digest}")
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE ${DNC_OPTIMIZE} ${ARGN})
  install(TARGETS ${name} DESTINATION prebuilt)
endfunction()

set(flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
set(flags_avx512_bf16 ${flags_avx512_vnni} -mavx512bf16)
set(flags_avx2 -mavx2 -mfma)
if(NOT DNC_ISAS)
  set(DNC_ISAS portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(DNC_ISAS ${known_isas})
  endif()
endif()
foreach(isa IN LISTS DNC_ISAS)
  if(NOT isa IN_LIST known_isas)
    message(FATAL_ERROR "DNC_ISAS holds '${isa}'; choose from ${known_isas}")
  endif()
  add_kernels(cpu_${isa} "${cpu_sources}" -ffp-contract=fast -fno-math-errno ${flags_${isa}})
  if(APPLE)  # binds on loading to the OpenMP that torch has loaded; a second copy would abort
    ask_python(torch_folder "import torch; print(torch.__path__[0])")
    target_compile_options(cpu_${isa} PRIVATE
      "SHELL:-Xclang -fopenmp" "-idirafter${torch_folder}/include")
  elseif(OpenMP_CXX_FOUND)
    target_link_libraries(cpu_${isa} PRIVATE OpenMP::OpenMP_CXX)
  else()
    message(WARNING "There is no OpenMP, so cpu_${isa} will run on one thread")
    target_compile_options(cpu_${isa} PRIVATE -fopenmp-simd)
  endif()
endforeach()

if(DNC_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "75;80;90a-real" CACHE STRING "Compute capabilities, as numbers")
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "native|all")
    message(FATAL_ERROR "List CMAKE_CUDA_ARCHITECTURES as numbers, such as '80;89'")
  endif()
  # A 9.0 card takes the Hopper kernels, which exist only in sm_90a; in any other code they trap.
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^90")
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90a-real)
  enable_language(CUDA)
  add_kernels(cuda "${cuda_sources}" --expt-relaxed-constexpr)
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^7")  # the convolutions need 8.0
  foreach(source IN LISTS convolutions)
    cmake_path(GET source STEM name)
    add_kernels(${name} "${source}" --expt-relaxed-constexpr)
  endforeach()
endif()
