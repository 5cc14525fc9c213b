// Linux drives the fan with a timer, whose third output reaches it through the fabric.
module fan (
    input wire [2:0] waves,
    output wire [0:0] enable
);
    assign enable = waves[2];
endmodule
