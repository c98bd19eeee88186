# firmstep::firmstep is the freestanding core. firmstep::host adds threads and files on POSIX.
cmake_minimum_required(VERSION 3.21)
project(firmstep LANGUAGES C)

include(GNUInstallDirs)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/host) # a model's C folder comes without it
    option(FIRMSTEP_HOST "Build the parts that need POSIX" ${UNIX})
endif()
option(FIRMSTEP_INSTALL "Add firmstep to the install target" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(firmstep STATIC ${sources})
add_library(firmstep::firmstep ALIAS firmstep)
target_include_directories(firmstep PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(firmstep PRIVATE c_std_11)
# These come after the parent project's flags, and so undo a global -ffast-math.
target_compile_options(firmstep PRIVATE
    -ffp-contract=off -fno-fast-math -fno-math-errno -ffunction-sections -fdata-sections)
target_link_libraries(firmstep PUBLIC m) # sqrtf, where there is no instruction for it
set(targets firmstep)

if(FIRMSTEP_HOST)
    file(GLOB sources CONFIGURE_DEPENDS host/*.c)
    add_library(firmstep_host STATIC ${sources})
    add_library(firmstep::host ALIAS firmstep_host)
    set_target_properties(firmstep_host PROPERTIES EXPORT_NAME host)
    target_include_directories(firmstep_host PUBLIC
        $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/host>)
    target_compile_features(firmstep_host PRIVATE c_std_11)
    target_compile_options(firmstep_host PRIVATE -ffp-contract=off -fno-fast-math -pthread)
    target_link_libraries(firmstep_host PUBLIC firmstep -pthread)
    list(APPEND targets firmstep_host)
endif()

if(UNIX) # so that a shared library can link them
    set_target_properties(${targets} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endif()

if(FIRMSTEP_INSTALL)
    install(TARGETS ${targets} EXPORT firmstep)
    install(DIRECTORY include/ TYPE INCLUDE)
    if(FIRMSTEP_HOST)
        install(DIRECTORY host/ TYPE INCLUDE FILES_MATCHING PATTERN firmstep_*.h)
    endif()
    install(EXPORT firmstep NAMESPACE firmstep:: FILE firmstepConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/firmstep)
endif()
