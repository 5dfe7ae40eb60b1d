// Describes C types as `usmpool_providers::abi::CType` describes Rust's.
#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>

template <class T, class = void> struct is_complete : std::false_type {};
template <class T> struct is_complete<T, std::void_t<decltype(sizeof(T))>> : std::true_type {};

template <class T> std::string shape();

template <class R, class... A> std::string signature(R (*)(A...)) {
    std::string arguments;
    ((arguments += (arguments.empty() ? "" : ",") + shape<A>()), ...);
    return "fn(" + arguments + ")" + shape<R>();
}

template <class T> std::string shape() {
    if constexpr (std::is_pointer_v<T>) {
        return "*" + shape<std::remove_pointer_t<T>>();
    } else if constexpr (std::is_function_v<T>) {
        return signature(static_cast<T *>(nullptr));
    } else if constexpr (std::is_void_v<T>) {
        return "void";
    } else if constexpr (!is_complete<T>::value) {
        return "void";
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
        return "int" + std::to_string(sizeof(T));
    } else if constexpr (std::is_floating_point_v<T>) {
        return "float" + std::to_string(sizeof(T));
    } else {
        return "struct" + std::to_string(sizeof(T));
    }
}
